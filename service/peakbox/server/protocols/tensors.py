"""Open Inference Protocol bodies: JSON, then the tensors of Triton's binary extension."""

import json
import math
import struct
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError, field_validator

from peakbox.errors import BadImage, TooLarge, format_validation_error
from peakbox.results import Result
from peakbox.server.uploads.forms import validate_image_count
from peakbox.server.uploads.parsing import Upload, decode_base64_upload, estimate_json_item_count

INPUT_METADATA = {"name": "image", "datatype": "BYTES", "shape": [-1]}
# All images' detections, concatenated. `count` has the number for each image.
OUTPUT_DATATYPES = {
    "boxes": "FP32",
    "scores": "FP32",
    "classes": "INT64",
    "labels": "BYTES",
    "count": "INT32",
}
_DTYPES = {"FP32": "<f4", "INT64": "<i8", "INT32": "<i4"}
_LENGTH_PREFIX = struct.Struct("<I")
_EXPECTED_INPUT_MESSAGE = (
    "Send one input, `image`, of BYTES: an encoded image file in each element."
)


Parameters = dict[str, Any]


class _ParameterizedModel(BaseModel):
    """Base model that treats null as absent, since MLServer's client sends unset as null."""

    parameters: Parameters = {}

    @field_validator("parameters", mode="before")
    @classmethod
    def _drop_nulls(cls, parameters: Any) -> Any:
        if isinstance(parameters, dict):
            return {name: value for name, value in parameters.items() if value is not None}
        return {} if parameters is None else parameters


class InputTensor(_ParameterizedModel):
    name: str
    datatype: str
    shape: Annotated[list[NonNegativeInt], Field(max_length=8)]
    data: list[Any] | None = None


class RequestedOutput(_ParameterizedModel):
    name: str


class InferRequest(_ParameterizedModel):
    id: str | None = None
    inputs: list[InputTensor] = []
    outputs: list[RequestedOutput] | None = None


def get_output_shape(output: str, row_count: int) -> list[int]:
    return [row_count, 4] if output == "boxes" else [row_count]


def parse_infer_request(
    body: bytes, json_length: str | None, max_images: int
) -> tuple[InferRequest, list[Upload]]:
    if json_length == "0":  # the body is one raw image file
        return InferRequest(parameters={"binary_data_output": True}), [body]
    json_end = len(body) if json_length is None else _parse_json_length(json_length, len(body))
    if estimate_json_item_count(body[:json_end]) > max_images:
        raise TooLarge(
            f"The JSON contains more than {max_images} values. {_EXPECTED_INPUT_MESSAGE}"
        )
    try:
        request = InferRequest.model_validate_json(body[:json_end])
    except ValidationError as error:
        raise BadImage(f"Invalid inference request ({format_validation_error(error)}).") from None
    # The input's name is ignored, since MLServer's codecs choose their own.
    if [tensor.datatype for tensor in request.inputs] != ["BYTES"]:
        raise BadImage(_EXPECTED_INPUT_MESSAGE)
    output_names = [tensor.name for tensor in request.outputs or []]
    if unknown := [name for name in output_names if name not in OUTPUT_DATATYPES]:
        raise BadImage(
            f"There is no output {unknown[0][:80]!r}. They are {', '.join(OUTPUT_DATATYPES)}."
        )
    return request, _extract_uploads(request.inputs[0], memoryview(body)[json_end:], max_images)


def _parse_json_length(text: str, body_size: int) -> int:
    if not (text.isdecimal() and len(text) < 20 and int(text) <= body_size):
        raise BadImage("Inference-Header-Content-Length must be the JSON's length in bytes.")
    return int(text)


def _extract_uploads(tensor: InputTensor, binary: memoryview, max_images: int) -> list[Upload]:
    validate_image_count(count := math.prod(tensor.shape), max_images)
    if tensor.parameters.get("binary_data_size", 0) != len(binary):
        raise BadImage(f"binary_data_size differs from the {len(binary)} bytes after the JSON.")
    uploads = (
        _unpack_bytes_tensor(binary, count)
        if binary
        else [_decode_json_element(element) for element in _flatten(tensor.data or [])]
    )
    if len(uploads) != count or not count:
        raise BadImage(f"The shape is {tensor.shape}, but the data has {len(uploads)} images.")
    tensor.data = None  # free the second copy of every image
    return uploads


def _unpack_bytes_tensor(binary: memoryview, count: int) -> list[Upload]:
    files: list[Upload] = []
    while len(binary) >= _LENGTH_PREFIX.size and len(files) < count:
        end = _LENGTH_PREFIX.size + _LENGTH_PREFIX.unpack_from(binary)[0]
        if end > len(binary):
            break
        files.append(bytes(binary[_LENGTH_PREFIX.size : end]))
        binary = binary[end:]
    if binary:
        raise BadImage(
            "The binary data does not match the shape. Each element is a 4-byte length and a file."
        )
    return files


def _flatten(data: list[Any]) -> list[Any]:
    return [
        element
        for item in data
        for element in (_flatten(item) if isinstance(item, list) else [item])
    ]


def _decode_json_element(element: Any) -> Upload:
    # JSON cannot carry raw bytes, so elements are base64.
    if isinstance(element, str):
        return decode_base64_upload(element)
    return BadImage(_EXPECTED_INPUT_MESSAGE)


def serialize_infer_response(
    request: InferRequest, results: Sequence[Result]
) -> tuple[bytes, bytes | None]:
    """Return the JSON header, and the binary tensors that follow it, if any were requested."""
    detections = [detection for result in results for detection in result.detections]
    values: dict[str, list[Any]] = {
        "boxes": [coordinate for detection in detections for coordinate in detection.box],
        "scores": [detection.score for detection in detections],
        "classes": [detection.class_id for detection in detections],
        "labels": [detection.label for detection in detections],
        "count": [len(result.detections) for result in results],
    }
    binary_by_default = request.parameters.get("binary_data_output", False)
    requested_outputs = {output.name: output.parameters for output in request.outputs or []}
    tensors, binary_tensors = [], []
    for name in requested_outputs or OUTPUT_DATATYPES:
        shape = get_output_shape(name, len(results if name == "count" else detections))
        tensor: dict[str, Any] = {"name": name, "datatype": OUTPUT_DATATYPES[name], "shape": shape}
        if requested_outputs.get(name, {}).get("binary_data", binary_by_default):
            binary_tensors.append(_pack_tensor(values[name], OUTPUT_DATATYPES[name]))
            tensor["parameters"] = {"binary_data_size": len(binary_tensors[-1])}
        else:
            tensor["data"] = values[name]
        tensors.append(tensor)
    response: dict[str, Any] = {
        "model_name": results[0].model,
        "model_version": results[0].revision,
        "outputs": tensors,
    }
    if request.id is not None:
        response["id"] = request.id
    notes = [
        f"image[{index}]: {note}" for index, result in enumerate(results) for note in result.notes
    ]
    if notes:  # a parameter cannot be a list
        response["parameters"] = {"notes": "\n".join(notes)}
    return json.dumps(response).encode(), b"".join(binary_tensors) if binary_tensors else None


def _pack_tensor(values: list[Any], datatype: str) -> bytes:
    if datatype == "BYTES":
        return b"".join(_LENGTH_PREFIX.pack(len(text)) + text for text in map(str.encode, values))
    return np.array(values, _DTYPES[datatype]).tobytes()
