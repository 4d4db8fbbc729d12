"""Content-addressed files for large tensors, so that a model's input shapes share weights.

ONNX Runtime writes one data file for a graph. A tensor's record gives its `offset` and `length`
there, and each prepacked copy as `prepacked_N`: `key|offset;length;checksum|...`.
"""

import hashlib
from pathlib import Path
from typing import BinaryIO

import onnx

_ALIGNMENT = 4096  # kernels need page-aligned prepacked weights


def split_weights(graph_path: Path, data_path: Path) -> None:
    """Split `data_path` into a file for each tensor, and update the graph's references."""
    model = onnx.load(graph_path, load_external_data=False)
    tensors = [tensor for tensor in model.graph.initializer if tensor.external_data]
    if not tensors:
        return
    with data_path.open("rb") as source:
        for tensor in tensors:
            _move_tensor(tensor, source, graph_path.parent)
    onnx.save(model, graph_path)
    data_path.unlink()


def _move_tensor(tensor: onnx.TensorProto, source: BinaryIO, directory: Path) -> None:
    record = {entry.key: entry.value for entry in tensor.external_data}
    content = bytearray()

    def copy_range(offset: str, length: str) -> int:
        """Append a range of `source` to the new file, and return its offset there."""
        content.extend(bytes(-len(content) % _ALIGNMENT))
        start = len(content)
        source.seek(int(offset))
        content.extend(source.read(int(length)))
        return start

    record["offset"] = str(copy_range(record["offset"], record["length"]))
    for field in [field for field in record if field.startswith("prepacked")]:
        key, *blobs = record[field].split("|")
        moved_blobs = []
        for blob in blobs:
            offset, length, checksum = blob.split(";")
            moved_blobs.append(f"{copy_range(offset, length)};{length};{checksum}")
        record[field] = "|".join([key, *moved_blobs])
    record["location"] = f"{hashlib.sha256(content).hexdigest()[:32]}.weights"
    (directory / record["location"]).write_bytes(content)
    for entry in tensor.external_data:
        entry.value = record[entry.key]
