"""Extraction of image files from a raw, JSON or multipart request body."""

import base64
import re
from collections.abc import Callable

from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ConfigDict, ValidationError

from peakbox.errors import BadImage, BadParameter, format_validation_error
from peakbox.server.query import DetectQuery
from peakbox.server.uploads.forms import (
    MAX_EXTRA_FIELDS,
    is_multipart,
    parse_form,
    validate_image_count,
)

# Invalid base64 fails only its own image, as a decoding error does.
Upload = bytes | BadImage

_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,1000}(?=\{)")
# Base64 or a data URI: bare, quoted or in a URL-encoded form. No image format matches.
_BASE64_START = re.compile(
    rb"""
    \s{0,1000} "?
    ( [\w.%-]{1,64} = [\w.%+-]{0,200} & ){0,9}  # a form's other fields
    ( [\w.%-]{1,64} = )?                        # the name of this one
    ( data: | data%3A | [\w+/%-]{32} )
    """,
    re.VERBOSE,
)
# Every image format has one of these bytes near its start, and text has none.
_BINARY_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f\xff]")
# Above this size, parsing blocks the event loop for longer than a thread handoff takes.
_MAX_INLINE_PARSE_BYTES = 512 * 1024


class JsonBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    image: str | None = None
    images: list[str] = []


async def run_parser[*Arguments, Parsed](
    parse: Callable[[bytes, *Arguments], Parsed], body: bytes, *arguments: *Arguments
) -> Parsed:
    if len(body) <= _MAX_INLINE_PARSE_BYTES:
        return parse(body, *arguments)
    return await run_in_threadpool(parse, body, *arguments)


def extract_uploads(
    body: bytes, content_type: str, max_images: int, query_type: type[DetectQuery]
) -> list[Upload]:
    if is_multipart(content_type):
        files = _parse_multipart_files(body, content_type, max_images, query_type)
        return list(map(to_upload, files))
    # No image format starts with a brace, and clients often get the content type wrong.
    if match := _JSON_START.match(body):
        return _parse_json_uploads(body[match.end() :], max_images)
    return [to_upload(body)]


def to_upload(content: bytes) -> Upload:
    """Return `content`, or an error if it is base64 text instead of an image file."""
    if _BASE64_START.match(content):
        return BadImage(
            "Expected an image file's raw bytes, but this looks like base64, which goes in JSON "
            'to /v1/detect, as {"image": "<base64>"}.'
        )
    return content


def estimate_json_item_count(text: bytes) -> int:
    """Return a lower bound on the number of images in a document, without parsing it."""
    # Base64 has no commas, and a data URI has one.
    return (text.count(b",") - MAX_EXTRA_FIELDS) // 2


def _parse_json_uploads(body: bytes, max_images: int) -> list[Upload]:
    validate_image_count(estimate_json_item_count(body), max_images)
    try:
        document = JsonBody.model_validate_json(body)
    except ValidationError as error:
        raise BadImage(
            f"Invalid JSON body ({format_validation_error(error)}). Send "
            '{"image": "<base64>"} or {"images": [...]}, with any options in the query string.'
        ) from None
    encoded_images = (
        document.images if document.image is None else [document.image, *document.images]
    )
    validate_image_count(len(encoded_images), max_images)
    return [decode_base64_upload(text) for text in encoded_images]


def decode_base64_upload(text: str) -> Upload:
    if text.startswith(("http://", "https://")):
        return BadImage("The server does not fetch URLs. Send the image itself, as base64.")
    if text.startswith("data:"):
        text = text.partition(",")[2]
    try:
        # This skips line breaks and accepts both alphabets. Extra padding is ignored.
        return base64.urlsafe_b64decode(text + "==")
    except ValueError:
        return BadImage("The image is neither base64 nor a data URI.")


def _parse_multipart_files(
    body: bytes, content_type: str, max_images: int, query_type: type[DetectQuery]
) -> list[bytes]:
    """Return the files in a form, regardless of their field names."""
    form = parse_form(body, content_type, max_images)
    file_names = set() if form.files else _find_file_field_names(form.fields)
    # Select by name, so that an empty or corrupt file keeps its index in the response.
    files = form.files or [value for name, value in form.fields if name in file_names]
    for name, value in form.fields:
        if name in query_type.model_fields:
            raise BadParameter(f"{name} belongs in the query string (?{name}=...), not the form.")
        if files and value and name not in file_names:  # a browser sends its empty inputs too
            raise BadParameter(
                f"Unknown form field {name[:80]!r}. A form holds only image files. Options go in "
                f"the query string: {', '.join(query_type.model_fields)}."
            )
    validate_image_count(len(files), max_images)
    return files


def _find_file_field_names(fields: list[tuple[str, bytes]]) -> set[str]:
    """Return the fields that contain files, for clients that send no filename."""
    names = {name for name, value in fields if _BINARY_BYTE.search(value, 0, 256)}
    return names or {name for name, value in fields if _BASE64_START.match(value)}
