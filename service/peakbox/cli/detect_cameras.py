"""The options of `peakbox detect` for cameras and events."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from peakbox.cli.output import print_message
from peakbox.cli.process_title import redact_process_title
from peakbox.errors import BadParameter
from peakbox.video.urls import is_camera

if TYPE_CHECKING:
    from peakbox.video.camera_group import CameraGroup
    from peakbox.video.events.recorder import DeliveryConfig


def _create_option(help_text: str, *names: str, **kwargs: Any) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="Cameras and events", **kwargs)


CameraFile = Annotated[
    Path | None,
    _create_option("YAML file of named cameras, with their lines and zones.", "--cameras"),
]
Certificate = Annotated[
    str | None,
    _create_option("Accept only the camera certificate with this fingerprint.", metavar="SHA256"),
]
SkipStill = Annotated[
    bool,
    _create_option("Reuse a camera's result while its scene is still, up to 1 s.", "--skip-still"),
]
EventsUrl = Annotated[
    str | None,
    _create_option(
        "Send crossings, zone entries and exits to a webhook (http://) or a broker (mqtt://).",
        metavar="URL",
        envvar="PEAKBOX_EVENTS",
    ),
]
HomeAssistant = Annotated[
    bool,
    _create_option(
        "Publish the counts as Home Assistant sensors, by MQTT discovery.",
        "--home-assistant",
        envvar="PEAKBOX_HOME_ASSISTANT",
    ),
]


def configure_cameras(
    paths: list[str], file: Path | None, certificate: str | None, skip_still: bool
) -> "CameraGroup | None":
    """Return the job's cameras, or None if its inputs are files."""
    if file is None and not any(map(is_camera, paths)):
        if not paths:
            raise BadParameter("Missing input: pass paths, camera URLs or --cameras.")
        if certificate or skip_still:
            raise BadParameter("--certificate and --skip-still require a camera.")
        return None
    if not all(map(is_camera, paths)):
        raise BadParameter("A camera cannot be combined with other inputs.")
    redact_process_title()
    from peakbox.video.camera_config import configure_urls, read_camera_file
    from peakbox.video.camera_group import CameraGroup

    configs = configure_urls(paths, certificate, print_message, is_in_group=file is not None)
    named, errors = read_camera_file(file, print_message) if file else ([], [])
    for error in errors:
        print_message(error, "red")
    return CameraGroup([*configs, *named], print_message, skip_still, errors)


def configure_delivery(
    url: str | None, home_assistant: bool, has_regions: bool, has_output: bool
) -> "DeliveryConfig | None":
    if not url:
        if home_assistant:
            raise BadParameter("--home-assistant requires --events mqtt://HOST.")
        return None
    if not has_regions:
        raise BadParameter("--events (or PEAKBOX_EVENTS) requires a line or a zone.")
    if not has_output:
        raise BadParameter("--events requires -o, which stores events until they are delivered.")
    redact_process_title()
    from peakbox.video.events.delivery import create_destination
    from peakbox.video.events.recorder import DeliveryConfig

    return DeliveryConfig(create_destination(url, home_assistant), print_message)
