"""The DeepStack and CodeProject.AI routes, which Frigate, Home Assistant and Blue Iris call."""

import math
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic_core import to_json

from peakbox import __version__
from peakbox.errors import BadImage, BadParameter
from peakbox.label_sets import COCO, normalize_label
from peakbox.results import Detection, Options, Result
from peakbox.server.access import is_authenticated, validate_api_key
from peakbox.server.admission import BodyMemoryTracker
from peakbox.server.problems import Problem
from peakbox.server.query import DetectQuery, validate_parameters
from peakbox.server.request_context import Service, pair_result_with_size
from peakbox.server.uploads.body import read_body
from peakbox.server.uploads.forms import Form, parse_form
from peakbox.server.uploads.parsing import run_parser, to_upload

_DEFAULT_MIN_CONFIDENCE = 0.4
_FRIGATE_MAX_PREDICTIONS = 20  # it raises IndexError on the 21st
# Frigate stops at the first label that does not have COCO's spelling.
_COCO_SPELLING = {normalize_label(label): label for label in COCO}


def add_deepstack_routes(app: FastAPI, service: Service) -> None:
    config = service.config

    async def receive_form(request: Request, tracker: BodyMemoryTracker) -> Form:
        body = await read_body(request, tracker, config)
        return await run_parser(parse_form, body, request.headers.get("content-type", ""), 1)

    async def receive_and_authenticate_form(request: Request) -> Form:
        async with service.admission.admit_unauthenticated() as tracker:
            form = await receive_form(request, tracker)
        validate_api_key(config.api_key, request.headers, form.get_field("api_key"))
        return form

    async def detect(request: Request, model: str | None = None) -> Response:
        start_time = time.perf_counter()
        form = None
        if not is_authenticated(config.api_key, request.headers):
            form = await receive_and_authenticate_form(request)
        # Clients that are configured by URL may add parameters of their own.
        query = validate_parameters(DetectQuery, request.query_params)
        with await service.admit_request(request, model or query.model, query.revision) as context:
            form = form or await receive_form(request, context.permit)
            image = form.files[0] if form.files else form.get_field("image")
            if not image:
                raise BadImage("The form contains no image. Send a file in the field `image`.")
            context.permit.reserve_body(form.body_size)
            limit = config.deepstack_limit or _get_client_limit(request, form)
            overrides = {
                "min_score": _parse_min_confidence(form, query.min_score),
                "max_detections": min(limit, query.max_detections),
            }
            options = context.model.resolve_options(query.model_copy(update=overrides))
            outcome = await context.process_image(
                context.model.submit, to_upload(image), options, pair_result_with_size
            )
            if isinstance(outcome, Problem):
                return outcome.to_response(request.scope["path"])
            milliseconds = round((time.perf_counter() - start_time) * 1000)
            return context.build_response(
                to_json(_build_response_body(outcome, milliseconds)), "application/json"
            )

    @app.post("/v1/vision/detection", include_in_schema=False)
    async def detect_with_default_model(request: Request) -> Response:
        return await detect(request)

    @app.post("/v1/vision/custom/list", include_in_schema=False)
    async def list_models(request: Request) -> dict[str, Any]:
        await receive_and_authenticate_form(request)
        return {"success": True, "models": list(service.models.get_catalog())}

    @app.post("/v1/vision/custom/{model}", include_in_schema=False)
    async def detect_with_named_model(request: Request, model: str) -> Response:
        return await detect(request, model)

    @app.get("/v1/status/updateavailable", include_in_schema=False)
    async def get_update_status() -> dict[str, Any]:
        """Return the version. Blue Iris uses this route as a health check."""
        major, minor, patch = map(int, __version__.split(".")[:3])
        version = {"major": major, "minor": minor, "patch": patch}
        versions = dict.fromkeys(("version", "current", "latest"), version)
        return {"success": True, "message": "", "updateAvailable": False, **versions}


def _get_client_limit(request: Request, form: Form) -> int:
    """Return the most predictions that the client accepts.

    Frigate does not identify itself, but it uses `requests` and sends no `min_confidence`.
    """
    uses_requests = request.headers.get("user-agent", "").startswith("python-requests/")
    is_frigate = uses_requests and not form.get_field("min_confidence")
    return _FRIGATE_MAX_PREDICTIONS if is_frigate else Options().max_detections


def _parse_min_confidence(form: Form, min_score: float | None) -> float:
    default = _DEFAULT_MIN_CONFIDENCE if min_score is None else min_score
    # Blue Iris runs on Windows, whose number format may have a decimal comma.
    text = form.get_field("min_confidence").strip().replace(b",", b".")
    try:
        if 0 <= (value := float(text or default)) <= 1:
            return value
    except ValueError:
        pass
    raise BadParameter("min_confidence must be a number from 0 to 1.")


def _build_response_body(result: Result, milliseconds: int) -> dict[str, Any]:
    body = {
        "success": True,
        "predictions": [_to_prediction(detection) for detection in result.detections],
        "count": len(result.detections),
        "message": ", ".join(detection.label for detection in result.detections),
        "processedBy": "Peakbox",
    }
    for name in ("duration", "inferenceMs", "processMs", "analysisRoundTripMs"):
        body[name] = milliseconds
    if result.notes:
        body["notes"] = result.notes
    return body


def _to_prediction(detection: Detection) -> dict[str, Any]:
    x1, y1, x2, y2 = detection.box
    return {
        "label": _COCO_SPELLING.get(normalize_label(detection.label), detection.label),
        "confidence": detection.score,
        "x_min": math.floor(x1),
        "y_min": math.floor(y1),
        "x_max": math.ceil(x2),
        "y_max": math.ceil(y2),
    }
