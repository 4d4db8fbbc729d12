"""The route `/v1/render`: the image, annotated or redacted."""

from functools import lru_cache, partial

from fastapi import FastAPI, Request, Response
from pydantic import Field

from peakbox.config import DrawStyle
from peakbox.imaging.decode import Pixels
from peakbox.imaging.rendering import encode_pixels, render_result
from peakbox.results import Result
from peakbox.server.metrics import list_labels
from peakbox.server.problems import Problem
from peakbox.server.protocols.detect import build_openapi_options, read_single_image
from peakbox.server.query import DetectQuery, parse_query_as
from peakbox.server.request_context import Service

_MEDIA_TYPE = "image/jpeg"

type _Rendered = tuple[Result, bytes]


class RenderQuery(DetectQuery):
    style: DrawStyle = Field("boxes", description="Draw labeled `boxes`, or `blur` each object.")


def add_render_route(app: FastAPI, service: Service) -> None:
    openapi_options = build_openapi_options(RenderQuery, is_batch=False)
    file_schema = {"type": "string", "format": "binary"}
    openapi_options["responses"][200] = {"content": {_MEDIA_TYPE: {"schema": file_schema}}}

    @app.post("/v1/render", response_class=Response, **openapi_options)
    async def render(request: Request) -> Response:
        """Detect objects in one image, and return it as an annotated or redacted JPEG."""
        query = _parse_render_query(request.scope["query_string"])
        with await service.admit_request(request, query.model, query.revision) as context:
            options = context.model.resolve_options(query)
            upload = await read_single_image(request, context, service.config, query)
            submit = partial(context.model.submit_render, render=partial(_render_jpeg, query.style))
            outcome = await context.process_image(submit, upload, options, _pair_with_size)
            if isinstance(outcome, Problem):
                return outcome.to_response(request.scope["path"])
            result, file = outcome
            service.metrics.record_detections(result.model, list_labels(result))
            return context.build_response(file, _MEDIA_TYPE, _build_headers(result))


@lru_cache(maxsize=64)
def _parse_render_query(query_string: bytes) -> RenderQuery:
    return parse_query_as(RenderQuery, query_string)


def _render_jpeg(style: DrawStyle, pixels: Pixels, result: Result) -> _Rendered:
    return result, encode_pixels(render_result(pixels, result, style))


def _pair_with_size(rendered: _Rendered) -> tuple[_Rendered, int]:
    return rendered, len(rendered[1])


def _build_headers(result: Result) -> dict[str, str]:
    headers = {
        "X-Revision": result.revision,
        "X-Detection-Count": str(len(result.detections)),
        "X-Page-Count": str(result.page_count),
    }
    return headers | ({"X-Note-Codes": ",".join(result.note_codes)} if result.notes else {})
