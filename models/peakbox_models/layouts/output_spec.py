"""The output specification of `--outputs`: `key=value` pairs that define a network's outputs."""

import re
import shlex
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from peakbox.errors import BadParameter, format_validation_error

_SLICE_PATTERN = re.compile(r"(?P<name>.+?)(\[(?P<start>\d*)(?P<colon>:?)(?P<stop>\d*)\])?")


class OutputSlice(NamedTuple):
    """The channels `start:stop` of the output `name`."""

    name: str
    start: int = 0
    stop: int | None = None

    def __str__(self) -> str:
        if self.stop == self.start + 1:
            return f"{self.name}[{self.start}]"
        if self.start or self.stop:
            return f"{self.name}[{self.start}:{self.stop or ''}]"
        return self.name


def _parse_slice(text: str) -> OutputSlice:
    match = _SLICE_PATTERN.fullmatch(text)
    if match is None:
        raise ValueError("expected an output name and optional channels, as in output[0:4]")
    start = int(match["start"] or 0)
    if match["start"] and not match["colon"]:
        return OutputSlice(match["name"], start, start + 1)
    return OutputSlice(match["name"], start, int(match["stop"]) if match["stop"] else None)


def _parse_slices(value: Any) -> Any:
    return [_parse_slice(text) for text in value.split(",")] if isinstance(value, str) else value


def _split_numbers(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


def _parse_anchors(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [[size.split("x") for size in level.split(",")] for level in value.split("/")]


def _normalize_spelling(value: Any) -> Any:
    return "center" if value == "centre" else value


OutputSlices = Annotated[tuple[OutputSlice, ...], BeforeValidator(_parse_slices)]  # one per level
AnchorSide = Annotated[float, Field(gt=0)]
BoxFormat = Literal["corners", "center", "top-left", "distances"]


class OutputSpec(BaseModel):
    """The fields are the public keys of `--outputs`. See docs/other-models.md."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # Either a box and its scores for each row or cell...
    boxes: OutputSlices = ()
    scores: OutputSlices = ()
    objectness: OutputSlices = ()
    classes: OutputSlices = ()
    # ...or a heatmap, with a size and an offset at each peak.
    heat: OutputSlices = ()
    size: OutputSlices = ()
    offset: OutputSlices = ()

    axes: Literal["channels-first", "channels-last"] | None = None
    form: Annotated[BoxFormat | None, BeforeValidator(_normalize_spelling)] = None
    units: Literal["pixels", "fraction", "cells"] | None = None
    order: Literal["xy", "yx"] = "xy"
    sizes: Literal["plain", "log", "bins"] = "plain"
    strides: Annotated[
        tuple[Annotated[int, Field(ge=1)], ...], BeforeValidator(_split_numbers)
    ] = ()
    point: Annotated[float, Field(ge=0, le=1)] | None = None
    anchors: Annotated[
        tuple[tuple[tuple[AnchorSide, AnchorSide], ...], ...], BeforeValidator(_parse_anchors)
    ] = ()
    coding: Literal["yolov3", "yolov5", "ssd"] | None = None
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    background: Literal["none", "first", "last"] = "none"
    report: Literal["best-class", "every-class"] = "best-class"

    @classmethod
    def parse(cls, text: str) -> "OutputSpec":
        try:
            tokens = shlex.split(re.sub(r"[ \t]*([=,])[ \t]*", r"\1", text), comments=True)
        except ValueError as error:
            raise BadParameter(f"--outputs: {error}.") from error
        values: dict[str, str] = {}
        for token in tokens:
            key, _, value = token.partition("=")
            if key not in cls.model_fields or not value:
                raise BadParameter(
                    f"--outputs takes key=value pairs, or a file of them, not {token[:60]!r}. "
                    f"The keys are {', '.join(cls.model_fields)}."
                )
            if key in values:
                raise BadParameter(f"--outputs sets {key} twice.")
            values[key] = value
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise BadParameter(f"--outputs: {format_validation_error(error)}") from error

    def apply_overrides(self, overrides: "OutputSpec") -> "OutputSpec":
        return self.model_copy(
            update={key: getattr(overrides, key) for key in overrides.model_fields_set}
        )

    def __str__(self) -> str:
        """Return text that `parse` converts back to this specification."""
        set_fields = [
            (key, value) for key, value in self if key in self.model_fields_set and value != ()
        ]
        return " ".join(
            f"{key}={_format_value(key, value)}" for key, value in set_fields if value is not None
        )


def _format_value(key: str, value: Any) -> str:
    if key == "anchors":
        return "/".join(",".join(f"{w:g}x{h:g}" for w, h in level) for level in value)
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
