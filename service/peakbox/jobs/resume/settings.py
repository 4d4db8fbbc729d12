"""Matching a run's settings with those of the stored job."""

from pathlib import Path
from typing import Any

from peakbox.errors import BadParameter
from peakbox.jobs.resume.manifest import JobManifest
from peakbox.results import MAX_DETECTIONS

V1_MAX_DETECTIONS = 100
# Settings that may come from the model card, and so differ between revisions.
_MODEL_SETTINGS = ("revision", "min_score", "class_min_scores", "iou", "classes")


def validate_settings(
    manifest: JobManifest,
    settings: dict[str, Any],
    options: dict[str, Any] | None,
    output_path: Path,
) -> None:
    """Raise BadParameter if `settings` differ, except in an endless job's model defaults."""
    previous = manifest.settings
    if manifest.version == 1:
        previous = _migrate_settings(previous, settings)
    if manifest.is_endless and previous["revision"] != settings["revision"]:
        previous = previous | {"revision": settings["revision"]}
        if manifest.options in (options, None):
            previous |= {name: settings.get(name) for name in _MODEL_SETTINGS}
    changes = [
        f"{name} was {previous.get(name)} and is now {value}"
        for name, value in settings.items()
        if previous.get(name) != value
    ]
    if changes:
        raise BadParameter(
            f"{output_path} was written with different settings: {'; '.join(changes)}. Use the "
            "original settings to resume, or choose another output."
        )


def _migrate_settings(old: dict[str, Any], requested: dict[str, Any]) -> dict[str, Any]:
    """Add the missing settings, and map the old default `max_detections` to the new one."""
    settings = {"across_classes": False, "track": False} | old
    if (old["max_detections"], requested["max_detections"]) == (V1_MAX_DETECTIONS, MAX_DETECTIONS):
        settings["max_detections"] = MAX_DETECTIONS
    return settings
