"""`peakbox detect`."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from peakbox.cli import detect_cameras, detect_ray, progress, target
from peakbox.cli.detect_summary import print_skipped_inputs, print_summary
from peakbox.cli.output import print_message
from peakbox.config import DrawStyle
from peakbox.errors import BadParameter, PeakboxError
from peakbox.results import MAX_DETECTIONS

if TYPE_CHECKING:
    from peakbox.jobs.job import Job, JobConfig
    from peakbox.video.camera_group import CameraGroup

Format = Literal[
    "jsonl", "json", "csv", "parquet", "coco", "label-studio", "cvat", "voc", "yolo", "ultralytics"
]


def _create_output_option(help_text: str, *names: str) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="Output")


def _create_video_option(help_text: str, *names: str, **kwargs: Any) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="Videos and cameras", **kwargs)


def detect(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            help="Images, videos, directories, quoted globs, tar or zip archives, s3:// URLs, "
            "camera URLs, or - for paths on stdin."
        ),
    ] = None,
    output_location: Annotated[
        str | None,
        _create_output_option(
            "Output file or s3:// URL, or directory for label files. Default: stdout.",
            "--output",
            "-o",
        ),
    ] = None,
    format: Annotated[
        Format | None, _create_output_option("Default: from the suffix of -o, else jsonl.")
    ] = None,
    annotations: Annotated[
        Path | None,
        _create_output_option("For COCO results: the COCO JSON file with image and category ids."),
    ] = None,
    draw: Annotated[
        Path | None,
        _create_output_option("Directory for annotated images, or an annotated video: OUT.mp4."),
    ] = None,
    draw_style: Annotated[
        DrawStyle, _create_output_option("For --draw: labeled boxes, or blur to redact objects.")
    ] = "boxes",
    crops: Annotated[
        Path | None, _create_output_option("Directory for a JPEG of each detection.")
    ] = None,
    min_score: target.MinScore = None,
    class_min_scores: target.ClassMinScores = None,
    iou: target.Iou = None,
    max_detections: Annotated[
        int, typer.Option(min=1, help="Maximum number of detections per image.")
    ] = MAX_DETECTIONS,
    classes: Annotated[str, typer.Option(help="Comma-separated labels or class ids to keep.")] = "",
    across_classes: Annotated[
        bool, typer.Option("--across-classes", help="Use class-agnostic NMS.")
    ] = False,
    tile: target.Tile = None,
    roi: Annotated[
        str | None,
        typer.Option(metavar="X1,Y1,X2,Y2", help="Region of interest: detect in this crop only."),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Watch directories for new files until interrupted.")
    ] = False,
    every: Annotated[int, _create_video_option("Process every Nth frame.", min=1)] = 1,
    videos: Annotated[
        bool, _create_video_option("Include videos found in directories.", "--videos")
    ] = False,
    track: Annotated[
        bool, _create_video_option("Track objects, adding a track_id to each.", "--track")
    ] = False,
    continuous: Annotated[
        bool,
        _create_video_option(
            "Track through the videos, in order of name, as one recording.", "--continuous"
        ),
    ] = False,
    line: Annotated[
        list[str] | None,
        _create_video_option("Count crossings of the line x1,y1,x2,y2, in pixels. Repeatable."),
    ] = None,
    zone: Annotated[
        list[str] | None,
        _create_video_option("Count objects in the rectangle x1,y1,x2,y2, or in a polygon."),
    ] = None,
    camera_file: detect_cameras.CameraFile = None,
    certificate: detect_cameras.Certificate = None,
    skip_still: detect_cameras.SkipStill = False,
    events: detect_cameras.EventsUrl = None,
    home_assistant: detect_cameras.HomeAssistant = False,
    url: target.Urls = None,
    model: target.Model = None,
    revision: target.Revision = None,
    api_key: target.ApiKey = None,
    device: target.Device = "auto",
    ray: detect_ray.RayAddress = None,
    concurrency: target.Concurrency = target.DEFAULT_CONCURRENCY,
    wait: target.Wait = target.DEFAULT_RECONNECT_SECONDS,
    timeout: target.Timeout = target.DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Detect objects in images, videos or camera streams, and write JSON Lines.

    With -o, running the command again resumes the job. An unreadable image gets a record with
    `error`, and the exit status is then 1.
    """
    from peakbox.jobs.bucket_output import open_bucket_output
    from peakbox.jobs.job import Job, JobConfig
    from peakbox.jobs.resumable_job import ResumableJob
    from peakbox.jobs.sources import is_streamed
    from peakbox.jobs.streaming_job import ResumableStreamingJob, StreamingJob
    from peakbox.system.tuning import release_memory
    from peakbox.video.tracking.regions import Line, Zone

    paths = paths or []
    is_streaming = any(map(is_streamed, paths))
    cameras = None
    if not is_streaming or camera_file is not None:
        cameras = detect_cameras.configure_cameras(paths, camera_file, certificate, skip_still)
    is_camera = cameras is not None
    has_regions = bool(line or zone or (cameras and cameras.has_regions))
    job_config = JobConfig(
        options={
            "min_score": min_score,
            "class_min_scores": class_min_scores,
            "iou": iou,
            "max_detections": max_detections,
            "classes": classes or None,
            "across_classes": across_classes,
            "tile": tile,
            "roi": roi,
        },
        every=every,
        track=track or continuous or has_regions or camera_file is not None,
        is_continuous=continuous,
        lines=tuple(map(Line.parse, line or ())),
        zones=tuple(map(Zone.parse, zone or ())),
        draw=draw,
        draw_style=draw_style,
        crops=crops,
        delivery=detect_cameras.configure_delivery(
            events, home_assistant, has_regions, has_output=output_location is not None
        ),
    )
    if (is_streaming or ray) and (watch or videos or is_camera or job_config.track):
        raise BadParameter(
            "Cameras, --watch, --videos and --track do not apply to object storage, archives "
            "or --ray."
        )
    if ray is not None:
        if url or annotations or draw or crops or format not in (None, "parquet"):
            raise BadParameter(
                "--ray runs --model on each node and writes only Parquet, so it excludes --url "
                "(and PEAKBOX_URL), --annotations, --draw, --crops and other formats."
            )
        detect_ray.run_on_ray(
            ray, paths, output_location, model, revision, device, job_config.options
        )
        return
    bucket_output = open_bucket_output(output_location, format, is_live=is_camera or watch)
    output = Path(output_location) if output_location is not None else None
    output = bucket_output.path if bucket_output else output
    format_name = _resolve_format(output, format, annotations, is_camera)
    if is_streaming:
        run_job = _prepare_streaming_job(paths, job_config)
    elif cameras:
        run_job = _prepare_camera_job(cameras, watch, job_config)
    else:
        run_job = _prepare_file_job(paths, videos, watch, job_config)

    # Results printed to a terminal already show progress.
    track_progress = (
        progress.track_progress if output or not sys.stdout.isatty() else _skip_progress
    )
    with target.open_target(
        url,
        model,
        device,
        api_key,
        revision=revision,
        concurrency=concurrency,
        wait=wait,
        timeout=timeout,
        target_latency=cameras.get_target_latency(every) if cameras else 0,
    ) as detector:
        if output is None:
            job = (StreamingJob if is_streaming else Job)(detector, job_config, track_progress)
        else:
            job = (ResumableStreamingJob if is_streaming else ResumableJob)(
                detector, job_config, track_progress, output, format_name, annotations
            )
        if is_camera or watch:
            release_memory()  # that loading the model used
            _stop_on_signal(job_config.stop)
        try:
            run_job(job)
            if bucket_output is not None:
                bucket_output.upload()
        except (PeakboxError, OSError, KeyboardInterrupt):
            if job.summary.image_count > job.summary.resumed_count:
                resume_hint = "" if output is None else " Run the same command to resume."
                print_message(
                    f"Stopped early, after {job.summary.image_count:,} images.{resume_hint}"
                )
            raise
    print_summary(job.summary, bucket_output.url if bucket_output else output)
    if job.summary.failures or job.summary.render_errors or (cameras and cameras.errors):
        raise typer.Exit(1)


def _resolve_format(
    output: Path | None, requested_format: str | None, annotations: Path | None, is_camera: bool
) -> str:
    from peakbox.jobs.formats import FORMATS, choose_format
    from peakbox.jobs.formats.base import FileFormat
    from peakbox.jobs.resume.output import read_stored_format, validate_absent_or_empty

    if annotations is not None:
        if requested_format not in (None, "coco"):
            raise BadParameter(f"--annotations requires --format coco, not {requested_format}.")
        requested_format = "coco"
    if output is None:
        if requested_format not in (None, "jsonl"):
            raise BadParameter(f"--format {requested_format} needs an output path (-o).")
        return "jsonl"
    previous_format = read_stored_format(output)
    if previous_format is None and output.is_file() and output.stat().st_size:
        validate_absent_or_empty(output)  # this error takes precedence over an unknown suffix
    if previous_format is None or (requested_format is None and previous_format != "jsonl"):
        name = choose_format(output, requested_format)
    else:  # a resumed job keeps its format; 0.2.0 wrote JSON Lines under any suffix
        name = requested_format or previous_format
    format = FORMATS[name]
    if is_camera and format.is_annotation_format:
        raise BadParameter(f"--format {name} labels files, and camera frames are not stored.")
    if isinstance(format, FileFormat):
        format.check_dependencies()
    return name


def _prepare_camera_job(
    cameras: "CameraGroup", watch: bool, job_config: "JobConfig"
) -> Callable[["Job"], None]:
    if watch:
        raise BadParameter("A camera cannot be combined with --watch.")
    job_config.validate_for_cameras(len(cameras.configs))
    return lambda job: job.process_cameras(cameras)


def _prepare_file_job(
    paths: list[str], include_videos: bool, is_watching: bool, job_config: "JobConfig"
) -> Callable[["Job"], None]:
    from peakbox.jobs.inputs import find_inputs
    from peakbox.jobs.watch import watch_inputs

    if is_watching and "-" in paths:
        raise BadParameter("--watch requires directories or globs, not a list on stdin (-).")
    list_inputs = partial(find_inputs, paths, include_videos, allow_empty=is_watching)
    inputs = list_inputs()
    job_config.validate_for_files(inputs, is_watching)
    print_skipped_inputs(inputs)
    scan_inputs = partial(list_inputs, allow_missing=True)
    return lambda job: job.process_files(
        inputs, watch_inputs(scan_inputs, job_config.stop) if is_watching else None
    )


def _prepare_streaming_job(paths: list[str], job_config: "JobConfig") -> Callable[[Any], None]:
    from peakbox.jobs.sources import StreamedInputs

    inputs = StreamedInputs(paths)
    job_config.validate_for_files(inputs.local, is_watching=False)

    def run_job(job: Any) -> None:
        job.process_sources(inputs)
        print_skipped_inputs(inputs.local, accepts_videos=False)  # known only after the listing

    return run_job


def _stop_on_signal(stop: threading.Event) -> None:
    """Set `stop` on SIGINT or SIGTERM, so that outputs are finalized. A second signal aborts."""

    def handle_signal(*_: object) -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.default_int_handler)
        # The interrupted code may hold the event's lock.
        threading.Thread(target=stop.set).start()

    signal.signal(signal.SIGINT, handle_signal)
    signal.signal(signal.SIGTERM, handle_signal)


def _skip_progress(entries: Iterable[Any], *_: object) -> Iterable[Any]:
    return entries
