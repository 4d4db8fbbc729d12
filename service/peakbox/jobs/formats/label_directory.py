"""The output of a `DirectoryFormat`, which users correct, split and prune.

Each file is written once. One that the user has edited, moved or deleted stays that way.
"""

import filecmp
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from peakbox.config import EngineConfig
from peakbox.errors import PeakboxError
from peakbox.files import add_path_to_errors
from peakbox.imaging.drawing import encode_jpeg
from peakbox.imaging.inputs import load_image, to_file_bytes
from peakbox.jobs.formats.base import DirectoryFormat, JobResults
from peakbox.jobs.layout import OutputLayout, get_temporary_path, is_path_error, write_if_absent
from peakbox.jobs.rendering import attach_images, format_missing_image
from peakbox.jobs.resume.output import JobOutput
from peakbox.records import ResultRecord, get_version_number
from peakbox.streaming import iter_futures
from peakbox.video.tasks import Task

# Concurrent fsync calls share one commit of the file system's journal.
_WRITER_THREAD_COUNT = 16
_COMMIT_BATCH_SIZE = 256


class _NewFile(NamedTuple):
    key: str
    path: Path
    encode: Callable[[], bytes]


class LabelDirectory:
    def __init__(self, format: DirectoryFormat, output: JobOutput, layout: OutputLayout) -> None:
        self._format, self._output, self._layout = format, output, layout
        self._index = output.index
        self._label_root = output.path / format.label_directory
        self.conflicts: list[str] = []  # existing files whose content differs from the results
        self.errors: list[str] = []
        self._rename_staged_files()

    def write_files(self, results: JobResults) -> None:
        """Write the files that were never written."""
        self._output.path.mkdir(exist_ok=True)
        for name, text in self._format.build_metadata_files(results.labels).items():
            self._write_metadata_file(self._output.path / name, text.encode())
        self._commit_files(self._iter_new_labels(results.iter_successful_records()))
        if self._format.image_directory is not None:
            self._commit_files(self._iter_new_images(results.iter_successful_records()))

    def mark_written(self, records: Iterable[ResultRecord]) -> None:
        self._index.mark_written(
            self._get_key(kind, record) for record in records for kind in ("label", "image")
        )

    def remove_outputs(self, record: ResultRecord) -> Path | None:
        """Remove the files of a stale record, so that they are written again.

        If the user has edited its label file, keep that and the image copy, and return its path.
        """
        label_path = self._get_label_path(record)
        if not os.path.isfile(label_path):  # noqa: PTH113 (it never raises)
            return None  # moved or deleted, or not written yet
        if label_path.read_bytes() != self._format.encode_labels(record):
            return label_path
        if self._format.image_directory is not None:
            image_path = self._get_image_path(record)
            if not os.path.lexists(image_path) and self._is_written("image", record):
                return None  # the label belongs to the copy that the user moved
            if not _are_identical(image_path, self._layout.get_source_path(record)):
                self._index.unmark_written(self._get_key("image", record))
                name = image_path.relative_to(self._output.path)
                self._output.archive.move_file(image_path, name)
        self._index.unmark_written(self._get_key("label", record))
        label_path.unlink()
        return None

    def list_version_renames(self, record: ResultRecord) -> list[tuple[Path, Path]]:
        """Return the renames that free the plain names for the next version of an input."""
        layout, format = self._layout, self._format
        renames = layout.list_version_renames(self._label_root, record, format.suffix)
        if format.image_directory is None:
            return renames
        suffix = Path(record["file"]).suffix
        image_root = self._output.path / format.image_directory
        (old, new), directories = (
            [image_root / path.relative_to(self._label_root) for path in pair] for pair in renames
        )
        return [
            (old.with_suffix(suffix), new.with_suffix(suffix)),
            (directories[0], directories[1]),
            *renames,
        ]

    def _write_metadata_file(self, path: Path, data: bytes) -> None:
        """Write a class list. An unedited one is replaced when a new model revision adds labels."""
        if path.is_file() and self._index.is_written(_get_content_key(path.read_bytes())):
            if path.read_bytes() == data:
                return
            path.unlink()
        self._index.mark_written([_get_content_key(data)])
        if not write_if_absent(path, data):
            self.conflicts.append(str(path))

    def _iter_new_labels(self, records: Iterable[ResultRecord]) -> Iterator[_NewFile]:
        for record in records:
            path = self._get_label_path(record)
            encode = partial(self._format.encode_labels, record)
            if os.path.isfile(path) and path.read_bytes() != encode():  # noqa: PTH113
                self.conflicts.append(str(path))
            if not self._is_written("label", record):
                yield _NewFile(self._get_key("label", record), path, encode)

    def _iter_new_images(self, records: Iterable[ResultRecord]) -> Iterator[_NewFile]:
        missing = (
            record
            for record in records
            if not self._is_written("image", record) and self._layout.has_source(record)
        )
        for task in attach_images(missing, self._layout):
            if task.image is None:
                self.errors.append(format_missing_image(task.record))
            else:
                key, path = self._get_key("image", task.record), self._get_image_path(task.record)
                yield _NewFile(key, path, partial(_encode_image, task))

    def _commit_files(self, files: Iterable[_NewFile]) -> None:
        """Write temporary files, record them, then rename them: a crash repeats none."""
        with ThreadPoolExecutor(_WRITER_THREAD_COUNT) as pool:
            futures = iter_futures(
                lambda file: pool.submit(self._stage_file, file), files, _WRITER_THREAD_COUNT
            )
            staged = (result for future in futures if (result := future.result()))
            for batch in batched(staged, _COMMIT_BATCH_SIZE):
                self._index.mark_written(
                    (key for key, _ in batch),
                    (str(path.relative_to(self._output.path)) for _, path in batch),
                )
                self._rename_staged_files()

    def _stage_file(self, file: _NewFile) -> tuple[str, Path] | None:
        try:
            if file.path.is_dir():
                raise PeakboxError("a directory has that name")
            if not file.path.exists():
                data = file.encode()
                file.path.parent.mkdir(parents=True, exist_ok=True)
                with add_path_to_errors(file.path), get_temporary_path(file.path).open("wb") as out:
                    out.write(data)
                    out.flush()
                    os.fsync(out.fileno())
        except (PeakboxError, OSError) as error:
            if isinstance(error, OSError) and not is_path_error(error):
                raise
            self.errors.append(f"{file.path}: {error}")
            return None
        return file.key, file.path

    def _rename_staged_files(self) -> None:
        paths = [self._output.path / name for name in self._index.list_staged_paths()]
        for path in paths:
            temporary_path = get_temporary_path(path)
            if os.path.lexists(path):
                temporary_path.unlink(missing_ok=True)
            elif temporary_path.exists():
                try:
                    temporary_path.rename(path)
                except OSError as error:
                    if not is_path_error(error):
                        raise
                    self.errors.append(f"{path}: {error}")
        if paths:
            self._index.clear_staged_paths()

    def _is_written(self, kind: str, record: ResultRecord) -> bool:
        return self._index.is_written(self._get_key(kind, record))

    def _get_key(self, kind: str, record: ResultRecord) -> str:
        """Identify a file by its input, since its own path depends on the sibling images."""
        name = os.path.relpath(self._layout.get_source_path(record), self._layout.root)
        index = record.get("frame", record.get("page", ""))
        return f"{kind}:{get_version_number(record)}:{index}:{name}"

    def _get_label_path(self, record: ResultRecord) -> Path:
        return self._layout.get_output_path(self._label_root, record, self._format.suffix)

    def _get_image_path(self, record: ResultRecord) -> Path:
        """Return the copy's path. It must share the label's stem: a.png.png for a.png.txt."""
        name = self._get_label_path(record).relative_to(self._label_root)
        suffix = self._layout.get_relative_path(record).suffix
        return self._output.path / str(self._format.image_directory) / name.with_suffix(suffix)


def _are_identical(first: Path, second: str) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def _get_content_key(data: bytes) -> str:
    return f"content:{hashlib.sha256(data).hexdigest()}"


def _encode_image(task: Task) -> bytes:
    source, record = task.image, task.record
    assert source is not None
    if "page" in record:
        source = load_image(source, EngineConfig.max_pixels, page=record["page"]).pixels
    if isinstance(source, np.ndarray):
        return encode_jpeg(Image.fromarray(source))
    return to_file_bytes(source)
