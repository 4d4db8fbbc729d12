"""The playground's preview image: the upload as the server decodes it, as a small JPEG.

Browsers lack some formats, and disagree on the orientation of others.
"""

from functools import partial

import cv2
from fastapi import FastAPI, Request, Response

from peakbox.imaging.decode import DecodedImage
from peakbox.results import Options
from peakbox.server.problems import Problem
from peakbox.server.query import parse_query
from peakbox.server.request_context import Service
from peakbox.type_aliases import Size

_MAX_PREVIEW_SIDE = 1600


def add_preview_route(app: FastAPI, service: Service) -> None:
    @app.post("/playground/picture", include_in_schema=False)
    async def render_preview(request: Request) -> Response:
        """Render the preview through a model's queue, so the limits for detection apply."""
        with await service.admit_request(
            request, parse_query(request.scope["query_string"]).model
        ) as context:
            submit = partial(
                context.model.submit_decode,
                get_min_size=_compute_preview_size,
                convert=_encode_preview,
            )
            options = context.model.resolve_options(Options())
            outcome = await context.process_image(
                submit, await context.read_body(), options, _pair_with_size
            )
            if isinstance(outcome, Problem):
                return outcome.to_response(request.scope["path"])
            return context.build_response(outcome, "image/jpeg")


def _compute_preview_size(size: Size) -> Size:
    scale = min(1, _MAX_PREVIEW_SIDE / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _encode_preview(image: DecodedImage) -> bytes:
    resized = cv2.resize(
        image.pixels, _compute_preview_size(image.size), interpolation=cv2.INTER_AREA
    )
    return cv2.imencode(".jpg", cv2.cvtColor(resized, cv2.COLOR_RGB2BGR))[1].tobytes()


def _pair_with_size(file: bytes) -> tuple[bytes, int]:
    return file, len(file)
