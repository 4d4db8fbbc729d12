"""Multipart forms, parsed in memory. Starlette's parser would spool large uploads to disk."""

from dataclasses import dataclass, field
from urllib.parse import parse_qsl

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from peakbox.errors import BadImage, TooLarge

MAX_EXTRA_FIELDS = 100


@dataclass
class Form:
    body_size: int
    files: list[bytes] = field(default_factory=list)
    fields: list[tuple[str, bytes]] = field(default_factory=list)

    def get_field(self, name: str) -> bytes:
        return dict(self.fields).get(name, b"")


@dataclass
class _Part:
    headers: list[list[bytes]] = field(default_factory=list)  # name, value
    chunks: list[bytes] = field(default_factory=list)

    def parse_disposition(self) -> dict[bytes, bytes]:
        headers = {name.lower(): value for name, value in self.headers}
        return parse_options_header(headers.get(b"content-disposition"))[1]


def validate_image_count(count: int, max_images: int) -> None:
    if count > max_images:
        raise TooLarge(
            f"The request contains more than {max_images} images. Split it, or raise --max-images."
        )


def is_multipart(content_type: str) -> bool:
    return content_type.lstrip().lower().startswith("multipart/form-data")


def parse_form(body: bytes, content_type: str, max_images: int) -> Form:
    """Parse a form that has at most `max_images` files."""
    if not is_multipart(content_type):  # clients URL-encode a form that has no file
        pairs = parse_qsl(body[:10_000].decode(errors="replace"))
        return Form(len(body), fields=[(name, value.encode()) for name, value in pairs])
    form, boundary = Form(len(body)), parse_options_header(content_type)[1].get(b"boundary", b"")
    for part in _parse_parts(body, boundary, max_images):
        disposition, content = part.parse_disposition(), b"".join(part.chunks)
        if b"filename" not in disposition and b"filename*" not in disposition:
            form.fields.append((disposition.get(b"name", b"").decode(errors="replace"), content))
        elif disposition.get(b"filename") != b"" or content:  # else an empty file input
            form.files.append(content)
    validate_image_count(len(form.files), max_images)
    return form


def _parse_parts(body: bytes, boundary: bytes, max_images: int) -> list[_Part]:
    parts: list[_Part] = []
    end_markers = []

    def begin_part() -> None:
        validate_image_count(len(parts) - MAX_EXTRA_FIELDS, max_images)
        parts.append(_Part())

    def append_to_header(index: int, text: bytes) -> None:
        parts[-1].headers[-1][index] += text

    try:
        MultipartParser(
            boundary,
            {
                "on_part_begin": begin_part,
                "on_header_begin": lambda: parts[-1].headers.append([b"", b""]),
                "on_header_field": lambda data, start, end: append_to_header(0, data[start:end]),
                "on_header_value": lambda data, start, end: append_to_header(1, data[start:end]),
                "on_part_data": lambda data, start, end: parts[-1].chunks.append(data[start:end]),
                "on_end": lambda: end_markers.append(True),
            },
        ).write(body)
    except FormParserError:
        end_markers.clear()
    if not end_markers:
        raise BadImage(
            "The multipart body is truncated, or does not match the boundary in Content-Type. "
            "Let the HTTP library set that header."
        )
    return parts
