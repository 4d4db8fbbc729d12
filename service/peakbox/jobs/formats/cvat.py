"""CVAT XML 1.1 output: "for video" if the job is a single tracked video, else "for images"."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from peakbox.jobs.formats.base import JobResults
from peakbox.jobs.formats.xml_utils import (
    add_element,
    create_element,
    encode_file_name,
    serialize_element,
)
from peakbox.records import ResultRecord
from peakbox.video.file import read_stored_size

_UNMATCHABLE_ID = 1_000_000_000  # no task has this frame, so CVAT reports the unknown name


def write_annotations(results: JobResults, path: Path) -> None:
    is_single_video = _is_single_video(results)
    if is_single_video:
        results = _scale_to_stored_size(results)
    as_tracks = is_single_video and results.is_tracked
    with path.open("wb") as file:
        file.write(b'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n')
        file.write(b"<version>1.1</version>\n")
        file.write(serialize_element(_build_meta(results, as_tracks)))
        for element in (
            _iter_tracks(results) if as_tracks else _iter_images(results, is_single_video)
        ):
            file.write(serialize_element(element))
        file.write(b"</annotations>\n")


def _is_single_video(results: JobResults) -> bool:
    first_item = None
    for record in results.iter_successful_records():
        first_item = first_item or record["file"]
        if "frame" not in record or record["file"] != first_item:
            return False
    return first_item is not None


def _scale_to_stored_size(results: JobResults) -> JobResults:
    """Convert to CVAT's pixels: it applies a video's rotation, but not its sample aspect ratio."""
    size = read_stored_size(results.layout.get_source_path(next(results.iter_successful_records())))

    def scale_record(record: ResultRecord) -> ResultRecord:
        if size is None or "error" in record or size == (record["width"], record["height"]):
            return record
        scales = (size[0] / record["width"], size[1] / record["height"]) * 2
        detections = [
            item | {"box": [round(a * b, 2) for a, b in zip(item["box"], scales, strict=True)]}
            for item in record["detections"]
        ]
        return record | {"width": size[0], "height": size[1], "detections": detections}

    return replace(results, iter_records=lambda: map(scale_record, results.iter_records()))


def _build_meta(results: JobResults, as_tracks: bool) -> Element:
    meta = add_element(None, "meta")
    task = add_element(meta, "task", mode="interpolation" if as_tracks else "annotation")
    labels = add_element(task, "labels")
    for name in dict.fromkeys(results.labels):
        attributes = add_element(
            add_element(labels, "label", name=name, type="rectangle"), "attributes"
        )
        for attribute in (
            ("score", "track_id") if results.is_tracked and not as_tracks else ("score",)
        ):
            properties = {"mutable": True, "input_type": "text", "default_value": "", "values": ""}
            add_element(attributes, "attribute", name=attribute, **properties)
    if as_tracks:
        first_item = next(results.iter_successful_records())
        add_element(task, "original_size", width=first_item["width"], height=first_item["height"])
    return meta


def _predict_frame_numbers(results: JobResults) -> dict[str, int]:
    """Return each image's frame number in a task of the same files, or nothing if uncertain.

    CVAT takes `id` as the frame number of an image whose name it does not find. It sorts a task's
    files as text, with or without their directories, depending on how they were uploaded.
    """
    layout, paths = results.layout, []
    for record in results.iter_records():
        is_whole_image = not record.keys() & {"error", "frame", "page", "version"}
        if not is_whole_image or not Path(layout.get_source_path(record)).exists():
            return {}
        paths.append(layout.get_relative_path(record).as_posix())
    paths.sort()
    basenames = [path.rpartition("/")[2] for path in paths]
    if any(first >= second for first, second in pairwise(basenames)):
        return {}
    return {path: number for number, path in enumerate(paths)}


def _iter_images(results: JobResults, is_single_video: bool) -> Iterator[Element]:
    ids = {} if is_single_video else _predict_frame_numbers(results)
    for index, record in enumerate(results.iter_successful_records()):
        if is_single_video:  # CVAT's frame names in a video task
            id, name = record["frame"], f"frame_{record['frame']:06d}"
        else:
            path = results.layout.get_relative_path(record).as_posix()
            id, name = ids.get(path, _UNMATCHABLE_ID + index), encode_file_name(path)
        image = create_element(
            "image", id=id, name=name, width=record["width"], height=record["height"]
        )
        for detection in record["detections"]:
            image.append(
                _build_box(
                    detection, ("score", "track_id"), label=detection["label"], source="auto"
                )
            )
        yield image


def _iter_tracks(results: JobResults) -> Iterator[Element]:
    """Yield track elements. Each gap starts with an `outside` box, or CVAT interpolates it."""
    boxes: defaultdict[int, list[tuple[int, ResultRecord, bool]]] = defaultdict(list)
    previous: dict[int, ResultRecord] = {}
    for record in results.iter_successful_records():
        current: dict[int, ResultRecord] = {}
        for detection in record["detections"]:  # of duplicates, keep the highest score
            current.setdefault(detection["track_id"], detection)
        for id, detection in (previous | current).items():
            boxes[id].append((record["frame"], detection, id not in current))
        previous = current
    for id, track_boxes in boxes.items():
        labels = Counter(detection["label"] for _, detection, _ in track_boxes)
        track = create_element("track", id=id, label=labels.most_common(1)[0][0], source="auto")
        for frame, detection, is_outside in track_boxes:
            track.append(
                _build_box(detection, ("score",), frame=frame, outside=int(is_outside), keyframe=1)
            )
        yield track


def _build_box(detection: dict[str, Any], extras: tuple[str, ...], **attributes: object) -> Element:
    x1, y1, x2, y2 = detection["box"]
    box = create_element("box", **attributes, occluded=0, xtl=x1, ytl=y1, xbr=x2, ybr=y2, z_order=0)
    for name in extras:
        if name in detection:
            box.append(attribute := create_element("attribute", name=name))
            attribute.text = str(detection[name])
    return box
