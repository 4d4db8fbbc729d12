"""Reading an ONNX file's metadata without parsing its graph.

The `onnx` package would copy every weight, and its import slows every start.
"""

from collections.abc import Iterator

_METADATA_FIELD = 14  # of ModelProto
_KEY_FIELD, _VALUE_FIELD = 1, 2  # of StringStringEntryProto
_VARINT, _LENGTH_DELIMITED = 0, 2  # the only protobuf wire types in these two messages
_MAX_VARINT_BYTES = 10
_MAX_FIELD_COUNT = 100_000


def read_metadata(data: bytes) -> dict[str, str]:
    """Return `metadata_props`. Raise ValueError if `data` is truncated or not a ModelProto."""
    metadata = {}
    for number, payload in _iter_length_delimited_fields(memoryview(data)):
        if number == _METADATA_FIELD:
            entry = dict(_iter_length_delimited_fields(payload))
            key, value = (
                str(entry.get(field, b""), "utf-8", "replace")
                for field in (_KEY_FIELD, _VALUE_FIELD)
            )
            metadata[key] = value
    return metadata


def _iter_length_delimited_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    offset = 0
    for _ in range(_MAX_FIELD_COUNT):
        if offset == len(message):
            return
        tag, offset = _read_varint(message, offset)
        number, wire_type = divmod(tag, 8)
        if not number or wire_type not in (_VARINT, _LENGTH_DELIMITED):
            raise ValueError(f"invalid tag {tag}")
        value, offset = _read_varint(message, offset)
        if wire_type == _LENGTH_DELIMITED:
            if offset + value > len(message):
                raise ValueError(f"field {number} is truncated")
            yield number, message[offset : offset + value]
            offset += value
    raise ValueError(f"the message has over {_MAX_FIELD_COUNT} fields")


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the value at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(message[offset : offset + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError(f"invalid varint at offset {offset}")
