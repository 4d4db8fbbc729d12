"""Rendering of annotated or redacted images and videos (--draw), and crops (--crops)."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np

from peakbox.config import DrawStyle
from peakbox.errors import BadImage, BadParameter, PeakboxError
from peakbox.files import (
    IMAGE_SUFFIXES,
    OUTPUT_MARKER_SUFFIX,
    add_path_to_errors,
    has_suffix,
    read_image_file,
    write_atomically,
)
from peakbox.imaging.inputs import ImageSource
from peakbox.imaging.rendering import (
    crop_detection,
    encode_pixels,
    load_result_pixels,
    render_result,
)
from peakbox.jobs.inputs import Inputs, is_video, is_within
from peakbox.jobs.layout import OutputLayout, get_temporary_path, is_path_error, write_if_absent
from peakbox.records import ResultRecord
from peakbox.results import Result
from peakbox.streaming import iter_futures
from peakbox.system.cores import count_usable_cores
from peakbox.video.file import read_frames
from peakbox.video.frames import Frame
from peakbox.video.tasks import Task
from peakbox.video.writer import CONTAINERS, VideoWriter

IMAGE_SUFFIX = ".jpg"
_UNSAFE_CHARACTERS = re.compile(r"[^\w-]+")  # of a label in a file name

type ImageKind = DrawStyle | Literal["crops"]  # the content of an output directory


class _NoFramesError(Exception):
    """The source has no valid frame, so the encoder created no file."""


def is_video_output(draw: Path | None) -> bool:
    """Return whether --draw names a video file rather than a directory."""
    if draw is None or draw.is_dir():
        return False
    if draw.suffix.lower() in CONTAINERS:
        return True
    if is_video(draw.name) or has_suffix(draw.name, IMAGE_SUFFIXES):
        raise BadParameter(
            f"Invalid --draw {draw}: expected a directory, or a video file ending in "
            f"{', '.join(CONTAINERS)}."
        )
    return False


def mark_as_output(path: Path, inputs: Inputs) -> None:
    """Exclude `path` from the inputs of this job and, with a marker file, of later jobs."""
    output_path = path.resolve()
    if any(
        is_within(str(output_path), str(Path(directory).resolve()))
        for directory in inputs.directories
    ):
        output_path.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{output_path}{OUTPUT_MARKER_SUFFIX}").touch()
    inputs.exclude_output(str(output_path))


def render_video(
    tasks: Iterable[Task],
    path: Path,
    style: DrawStyle,
    before_replace: Callable[[Path], None] = lambda _: None,
) -> Iterator[Task]:
    """Yield `tasks` while encoding their frames, then move the video to `path` atomically."""
    with suppress(_NoFramesError), write_atomically(path, get_temporary_path(path)) as file:
        yield from _encode_tasks(tasks, path, file, style, live=False)
        if not file.exists():
            raise _NoFramesError
        before_replace(file)


def render_live_video(tasks: Iterable[Task], path: Path, style: DrawStyle) -> Iterator[Task]:
    """Yield `tasks` while encoding their frames to a video that stays playable after a crash."""
    return _encode_tasks(tasks, path, path, style, live=True)


def _encode_tasks(
    tasks: Iterable[Task], path: Path, file: Path, style: DrawStyle, live: bool
) -> Iterator[Task]:
    path.parent.mkdir(parents=True, exist_ok=True)
    start_time = None
    with add_path_to_errors(path), VideoWriter(file, path.suffix, live) as writer:
        for task in tasks:
            if "error" not in task.record and isinstance(task.image, np.ndarray):
                start_time = task.record["time"] if start_time is None else start_time
                pixels = render_result(task.image, Result.model_validate(task.record), style)
                writer.add_frame(pixels, task.record["time"] - start_time)
            yield task


def attach_frames(records: Iterable[ResultRecord], file: str) -> Iterator[Task]:
    """Yield a task for each record, with its frame decoded again, or None if unavailable."""
    frames = _iter_valid_frames(file)
    frame = None
    for record in records:
        if frame is not None and frame.index > record["frame"]:  # out-of-order record
            frames, frame = _iter_valid_frames(file), None
        if frame is None or frame.index < record["frame"]:
            frame = next(
                (candidate for candidate in frames if candidate.index >= record["frame"]), None
            )
        is_available = frame is not None and frame.index == record["frame"]
        yield Task(record, frame.to_rgb() if frame and is_available else None)


def _iter_valid_frames(file: str) -> Iterator[Frame]:
    with suppress(BadImage):
        yield from (item for item in read_frames(file) if isinstance(item, Frame))


def list_image_files(
    record: ResultRecord, layout: OutputLayout, directory: Path, kind: str
) -> list[Path]:
    """Return a record's files in `directory`: one drawn image, or a crop for each detection."""
    if kind != "crops":
        return [layout.get_output_path(directory, record, IMAGE_SUFFIX)]
    parent = directory / layout.get_relative_path(record, frame_suffix="")
    return [
        parent / f"{index}_{_UNSAFE_CHARACTERS.sub('_', detection['label'])[:50]}{IMAGE_SUFFIX}"
        for index, detection in enumerate(record["detections"])
    ]


def render_images(
    records: Iterable[ResultRecord], layout: OutputLayout, directories: Mapping[Path, ImageKind]
) -> list[str]:
    """Write the drawn images and crops that do not exist yet, and return any error messages."""

    def has_missing_files(record: ResultRecord) -> bool:
        return not all(
            os.path.lexists(path)
            for directory, kind in directories.items()
            for path in list_image_files(record, layout, directory, kind)
        )

    def encode_files(record: ResultRecord, source: ImageSource) -> Iterator[tuple[Path, bytes]]:
        result = Result.model_validate(record)
        pixels = load_result_pixels(source, result)
        for directory, kind in directories.items():
            images = (
                [crop_detection(pixels, detection) for detection in result.detections]
                if kind == "crops"
                else [render_result(pixels.copy(), result, kind)]
            )
            paths = list_image_files(record, layout, directory, kind)
            for path, image in zip(paths, images, strict=True):
                if not os.path.lexists(path):
                    yield path, encode_pixels(image)

    def write_files(task: Task) -> str | None:
        if task.image is None:
            return format_missing_image(task.record)
        try:
            for path, data in encode_files(task.record, task.image):
                write_if_absent(path, data)
        except (PeakboxError, OSError) as error:  # such as a changed input, or JPEG's size limit
            if isinstance(error, OSError) and not is_path_error(error):
                raise
            return f"{task.record['file']}: {error}"
        return None

    missing = (
        record
        for record in records
        if "error" not in record and has_missing_files(record) and layout.has_source(record)
    )
    thread_count = 2 * count_usable_cores()  # so that the cores encode during each fsync
    with ThreadPoolExecutor(thread_count) as pool:

        def submit_task(task: Task) -> Future[str | None]:
            return pool.submit(write_files, task)

        futures = iter_futures(submit_task, attach_images(missing, layout), thread_count + 2)
        return [error_message for future in futures if (error_message := future.result())]


def format_missing_image(record: ResultRecord) -> str:
    subject = f"frame {record['frame']}" if "frame" in record else "the image"
    return f"{record['file']}: {subject} no longer exists."


def attach_images(records: Iterable[ResultRecord], layout: OutputLayout) -> Iterator[Task]:
    for file, group in groupby(records, layout.get_source_path):
        if is_video(file):
            yield from attach_frames(group, file)
        else:
            yield from _attach_still_images(group, layout)


def _attach_still_images(records: Iterable[ResultRecord], layout: OutputLayout) -> Iterator[Task]:
    """Yield a task for each record of one file. All pages of a TIFF share one read."""
    image = None
    for record in records:
        if image is None or "page" not in record:
            image = layout.load_image(record)
        if "page" in record and isinstance(image, str):
            with suppress(PeakboxError):  # decoding the path then reports it
                image = read_image_file(image)
        yield Task(record, image)
