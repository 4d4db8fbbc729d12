"""The native detection routes: `/v1/detect` and `/v1/detect/batch`."""

from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field
from pydantic_core import to_json

from peakbox.errors import BadImage, BadParameter
from peakbox.results import Result
from peakbox.server.config import ServerConfig
from peakbox.server.problems import Problem, build_error_responses
from peakbox.server.query import DetectQuery, build_openapi_parameters, parse_query
from peakbox.server.request_context import RequestContext, Service
from peakbox.server.uploads.parsing import Upload, extract_uploads, run_parser

_JSON_MEDIA_TYPE = "application/json"
_RESPONSE_COPY_COUNT = 3  # alive simultaneously: per-image JSON, its concatenation, and the body


class Failure(BaseModel):
    error: Problem


class BatchResult(BaseModel):
    results: list[Result | Failure] = Field(description="One for each image, in order.")


def add_detect_routes(app: FastAPI, service: Service) -> None:
    @app.post(
        "/v1/detect", response_model=Result, **build_openapi_options(DetectQuery, is_batch=False)
    )
    async def detect(request: Request) -> Response:
        """Detect objects in one image: the raw body, a multipart file, or base64 in JSON."""
        query = parse_query(request.scope["query_string"])
        with await service.admit_request(request, query.model, query.revision) as context:
            options = context.model.resolve_options(query)
            upload = await read_single_image(request, context, service.config, query)
            outcome = await context.process_image(
                context.model.submit, upload, options, serialize_result
            )
            if isinstance(outcome, Problem):
                return outcome.to_response(request.scope["path"])
            return context.build_response(outcome, _JSON_MEDIA_TYPE)

    @app.post(
        "/v1/detect/batch",
        response_model=BatchResult,
        **build_openapi_options(DetectQuery, is_batch=True),
    )
    async def detect_batch(request: Request) -> Response:
        """Detect objects in several images. An invalid image yields its own error entry."""
        query = parse_query(request.scope["query_string"])
        with await service.admit_request(request, query.model, query.revision) as context:
            options = context.model.resolve_options(query)
            outcomes = await context.detect_images(
                await _read_images(request, context, service.config, query),
                options,
                serialize_result,
            )
            results = [
                to_json(Failure(error=outcome)) if isinstance(outcome, Problem) else outcome
                for outcome in outcomes
            ]
            return context.build_response(
                b'{"results":[%b]}' % b",".join(results), _JSON_MEDIA_TYPE
            )


async def read_single_image(
    request: Request, context: RequestContext, config: ServerConfig, query: DetectQuery
) -> Upload:
    uploads = await _read_images(request, context, config, query)
    if len(uploads) > 1:
        raise BadParameter(
            f"This route takes one image, not {len(uploads)}. /v1/detect/batch takes several."
        )
    return uploads[0]


async def _read_images(
    request: Request, context: RequestContext, config: ServerConfig, query: DetectQuery
) -> list[Upload]:
    content_type = dict(request.scope["headers"]).get(b"content-type", b"").decode("latin-1")
    body = await context.read_body()
    uploads = await run_parser(extract_uploads, body, content_type, config.max_images, type(query))
    if not uploads:
        raise BadImage("The request contains no image. Send files, or JSON with base64.")
    return uploads


def serialize_result(result: Result) -> tuple[bytes, int]:
    """Return the JSON and its peak size in bytes. JSON is a tenth of the objects' size."""
    text = to_json(result)
    return text, _RESPONSE_COPY_COUNT * len(text)


def build_openapi_options(query_type: type[DetectQuery], is_batch: bool) -> dict[str, Any]:
    """Describe the query and the body, which FastAPI cannot infer from these routes."""
    name = "images" if is_batch else "image"

    def build_object_schema(item: dict[str, str]) -> dict[str, Any]:
        value = {"type": "array", "items": item} if is_batch else item
        return {"schema": {"type": "object", "properties": {name: value}, "required": [name]}}

    file_schema = {"type": "string", "format": "binary"}
    content = {
        "multipart/form-data": build_object_schema(file_schema),
        "application/json": build_object_schema(
            {"type": "string", "description": "base64, or a data URI"}
        ),
    }
    if not is_batch:
        content["application/octet-stream"] = {"schema": file_schema}
    return {
        "openapi_extra": {
            "parameters": build_openapi_parameters(query_type),
            "requestBody": {"required": True, "content": content},
        },
        "responses": build_error_responses(400, 401, 403, 404, 408, 409, 413, 422, 429, 503, 504),
    }
