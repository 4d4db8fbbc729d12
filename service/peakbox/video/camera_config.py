"""The cameras of a job, from URLs or from a YAML file."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from peakbox.errors import BadParameter, format_validation_error
from peakbox.files import MAX_TEXT_BYTES, read_text
from peakbox.results import DetectKeywords, parse_options
from peakbox.video.camera import Camera
from peakbox.video.tracking.regions import Line, Zone
from peakbox.video.urls import redact_url

_Points = str | list[float] | list[tuple[float, float]]


@dataclass(frozen=True)
class CameraConfig:
    camera: Camera
    is_named: bool = False  # by the user, so that its URL may change between runs
    every: int | None = None
    options: DetectKeywords = field(default_factory=DetectKeywords)  # override the job's
    lines: tuple[Line, ...] = ()  # in addition to the job's
    zones: tuple[Zone, ...] = ()


class _CameraEntry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    url: str
    certificate: str | None = None
    every: int | None = Field(None, ge=1)
    roi: str | list[float] | None = None
    classes: str | list[str] | None = None
    lines: dict[str, _Points] = {}
    zones: dict[str, _Points] = {}


class _StrictLoader(yaml.BaseLoader):  # type: ignore[misc]
    """Loads every scalar as a string, so that `off` or `010` is a name, and rejects duplicates."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            ((key, _),) = Counter(key.value for key, _ in node.value).most_common(1)
            problem = f"duplicate key {redact_url(key)}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return mapping


def configure_urls(
    urls: Sequence[str],
    certificate: str | None,
    on_status: Callable[[str], None],
    is_in_group: bool,
) -> list[CameraConfig]:
    """Name each camera by its redacted URL, with a suffix such as #2 if that is not unique."""
    urls = list(dict.fromkeys(map(_substitute_variables, urls)))
    if certificate is not None and len(urls) != 1:
        raise BadParameter("--certificate requires exactly one URL. For more, use --cameras.")
    configs, name_counts = [], Counter[str]()
    for url in urls:
        name = redact_url(url)
        name_counts[name] += 1
        if name_counts[name] > 1:
            name += f"#{name_counts[name]}"
        camera = Camera(
            url,
            on_status,
            name=name,
            certificate=certificate,
            retry_at_start=is_in_group or len(urls) > 1,
        )
        configs.append(CameraConfig(camera))
    return configs


def read_camera_file(
    path: Path, on_status: Callable[[str], None]
) -> tuple[list[CameraConfig], list[str]]:
    """Return the valid cameras, and a message for each invalid one."""
    try:
        document = yaml.load(read_text(path, MAX_TEXT_BYTES), _StrictLoader)
    except yaml.MarkedYAMLError as error:  # its message quotes the line, which may have a password
        line_number = error.problem_mark.line + 1
        raise BadParameter(
            f"Invalid YAML in {path}, line {line_number}: {error.problem}."
        ) from None
    except yaml.YAMLError:
        raise BadParameter(f"Invalid YAML in {path}: it contains a control character.") from None
    entries = document.get("cameras") if isinstance(document, dict) and len(document) == 1 else None
    if not entries or not isinstance(entries, dict):
        raise BadParameter(f"{path} must have one key, `cameras`, that maps names to settings.")

    configs, errors = [], []
    for name, entry in entries.items():
        try:
            configs.append(_parse_entry(name, entry, on_status))
        except BadParameter as error:
            errors.append(f"Camera {redact_url(name)} in {path} is invalid: {error}")
    if not configs:
        raise BadParameter("\n".join(errors))
    return configs, errors


def _parse_entry(name: str, fields: object, on_status: Callable[[str], None]) -> CameraConfig:
    if not name or "://" in name:
        raise BadParameter("expected a name as the key, and the URL under `url`.")
    try:
        entry = _CameraEntry.model_validate({"url": fields} if isinstance(fields, str) else fields)
    except ValidationError as error:
        raise BadParameter(format_validation_error(error)) from None
    options = DetectKeywords()
    if entry.roi is not None:
        options["roi"] = entry.roi
    if entry.classes is not None:
        options["classes"] = entry.classes
    parse_options(options)
    url = _substitute_variables(entry.url)
    return CameraConfig(
        Camera(url, on_status, name=name, certificate=entry.certificate, retry_at_start=True),
        is_named=True,
        every=entry.every,
        options=options,
        lines=tuple(
            replace(Line.parse(_format_points(points)), name=line_name)
            for line_name, points in entry.lines.items()
        ),
        zones=tuple(
            replace(Zone.parse(_format_points(points)), name=zone_name)
            for zone_name, points in entry.zones.items()
        ),
    )


def _format_points(points: _Points) -> str:
    return points if isinstance(points, str) else json.dumps(points)


def _substitute_variables(url: str) -> str:
    """Replace each ${NAME} with its value, percent-encoded in the userinfo and the query."""

    def get_value(match: re.Match[str]) -> str:
        if not (value := os.environ.get(match[1])):
            raise BadParameter(f"the environment variable {match[1]} is unset or empty.")
        is_encoded = "@" in url[match.end() :] or "?" in url[: match.start()]
        return quote(value, safe="") if is_encoded else value

    return re.sub(r"\$\{(\w+)\}", get_value, url)
