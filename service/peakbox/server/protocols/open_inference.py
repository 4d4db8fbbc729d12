"""The Open Inference Protocol (KServe v2) over REST, compatible with `tritonclient`."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import ValidationError

from peakbox import __version__
from peakbox.errors import BadParameter, UnknownModel, format_validation_error
from peakbox.results import ModelInfo, Options, Result
from peakbox.server.problems import OPEN_INFERENCE_PREFIX, Problem
from peakbox.server.protocols.tensors import (
    INPUT_METADATA,
    OUTPUT_DATATYPES,
    Parameters,
    get_output_shape,
    parse_infer_request,
    serialize_infer_response,
)
from peakbox.server.query import DetectQuery
from peakbox.server.request_context import Service, pair_result_with_size
from peakbox.server.uploads.parsing import run_parser

_JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_PLATFORM = "onnx_onnxv1"
# Prefixes of the parameters that the Triton, MLServer and KServe clients add.
_RESERVED_PREFIXES = (
    *("timeout", "priority", "sequence_", "headers", "binary_data_output", "triton_"),
    "content_type",
)


def add_open_inference_routes(app: FastAPI, service: Service) -> None:
    models = service.models

    def register_route[Handler: Callable[..., Any]](
        method: str, path: str
    ) -> Callable[[Handler], Handler]:
        def register_handler(handler: Handler) -> Handler:
            for route_path in {path, path.replace("{name}", "{name}/versions/{version}")}:
                app.add_api_route(
                    OPEN_INFERENCE_PREFIX + route_path,
                    handler,
                    methods=[method],
                    include_in_schema=False,
                )
            return handler

        return register_handler

    def get_model_info(request: Request) -> ModelInfo:
        return _validate_version(models.get_model_info(request.path_params["name"]), request)

    @register_route("GET", "")
    async def describe_server() -> dict[str, Any]:
        return {"name": "peakbox", "version": __version__, "extensions": ["binary_tensor_data"]}

    @register_route("GET", "/health/live")
    async def check_liveness() -> dict[str, bool]:
        return {"live": True}

    @register_route("GET", "/health/ready")
    async def check_readiness() -> dict[str, bool]:
        models.validate_ready()
        return {"live": True, "ready": True}

    @register_route("POST", "/repository/index")
    async def list_repository() -> list[dict[str, str]]:
        return [
            {"name": info.name, "version": info.revision, "state": "READY", "reason": ""}
            for info in models.list_model_info()
        ]

    @register_route("GET", "/models/{name}")
    async def describe_model(request: Request) -> dict[str, Any]:
        info = get_model_info(request)
        outputs = [
            {"name": name, "datatype": datatype, "shape": get_output_shape(name, -1)}
            for name, datatype in OUTPUT_DATATYPES.items()
        ]
        return {
            "name": info.name,
            "versions": [info.revision],
            "platform": _PLATFORM,
            "inputs": [INPUT_METADATA],
            "outputs": outputs,
        }

    @register_route("GET", "/models/{name}/ready")
    async def check_model_readiness(request: Request) -> dict[str, Any]:
        models.validate_ready()
        return {"name": get_model_info(request).name, "ready": True}

    @register_route("GET", "/models/{name}/config")
    async def get_triton_config(request: Request) -> dict[str, Any]:
        metadata = await describe_model(request)
        tensors = {
            direction: list(map(_to_triton_tensor, metadata[f"{direction}s"]))
            for direction in ("input", "output")
        }
        return {"name": metadata["name"], "platform": _PLATFORM, "max_batch_size": 0, **tensors}

    @register_route("POST", "/models/{name}/infer")
    async def infer(request: Request) -> Response:
        if misplaced := DetectQuery.model_fields.keys() & request.query_params:
            raise BadParameter(
                f"{min(misplaced)} is not read from this route's query string. Options go in "
                "`parameters`, and a revision in the path: /v2/models/NAME/versions/REVISION/infer."
            )
        with await service.admit_request(request, request.path_params["name"]) as context:
            _validate_version(context.model.info, request)
            json_length = request.headers.get(_JSON_LENGTH_HEADER)
            body = await context.read_body()
            inference_request, uploads = await run_parser(
                parse_infer_request, body, json_length, service.config.max_images
            )
            timeout_us = inference_request.parameters.get("timeout")
            if isinstance(timeout_us, int) and timeout_us > 0:
                context.deadline = min(context.deadline * 1e6, timeout_us) / 1e6
            options = context.model.resolve_options(_parse_options(inference_request.parameters))
            outcomes = await context.detect_images(uploads, options, pair_result_with_size)
            results: list[Result] = []
            for index, outcome in enumerate(outcomes):
                if isinstance(outcome, Problem):  # the protocol has no per-element errors
                    detail = f"image[{index}]: {outcome.detail}"
                    problem = Problem.from_status(outcome.status, detail)
                    return problem.to_response(request.scope["path"])
                results.append(outcome)
            json_body, binary = serialize_infer_response(inference_request, results)
            if binary is None:
                return context.build_response(json_body, "application/json")
            headers = {_JSON_LENGTH_HEADER: str(len(json_body))}
            return context.build_response(json_body + binary, "application/octet-stream", headers)


def _validate_version(info: ModelInfo, request: Request) -> ModelInfo:
    """Return `info` if the requested version is its revision, or 1, which many clients use."""
    if request.path_params.get("version", "1") not in ("1", info.revision):
        raise UnknownModel(f"Unknown version of {info.name}: expected {info.revision} or 1.")
    return info


def _to_triton_tensor(tensor: dict[str, Any]) -> dict[str, Any]:
    datatype = tensor["datatype"].replace("BYTES", "STRING")
    return {"name": tensor["name"], "data_type": f"TYPE_{datatype}", "dims": tensor["shape"]}


def _parse_options(parameters: Parameters) -> Options:
    fields: dict[str, Any] = {
        name: value for name, value in parameters.items() if not name.startswith(_RESERVED_PREFIXES)
    }
    if "classes" in fields:
        fields["classes"] = [str(fields["classes"])]
    try:
        return Options.model_validate(fields)
    except ValidationError as error:
        valid_names = ", ".join(Options.model_fields)
        raise BadParameter(
            f"{format_validation_error(error)}. The parameters are {valid_names}."
        ) from None
