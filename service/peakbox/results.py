"""Request options and results, shared by the Python API and HTTP."""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, cast, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    field_serializer,
    field_validator,
)
from pydantic_core import PydanticCustomError

from peakbox.card import Card, Fraction
from peakbox.config import DrawStyle
from peakbox.errors import BadParameter, format_validation_error
from peakbox.extras import translate_import_errors
from peakbox.notes import Note, NoteCode, parse_legacy_note

if TYPE_CHECKING:
    import numpy as np
    import supervision
    from numpy.typing import NDArray
    from PIL import Image

    from peakbox.imaging.inputs import ImageSource

MAX_DETECTIONS = 100_000  # Per image; far above any real scene.
NO_CLASS_ID = -1  # Matches no detection. It encodes an empty `classes` list in a query.
CLASS_ID_PREFIX = "id="  # Marks a key of `class_min_scores` as a class id, never a label.

# A label may contain commas and colons, so only a score ends an entry.
_CLASS_MIN_SCORE = re.compile(r"(.+?):\s*([-+.\de]+)\s*(?:,\s*|$)")
_QUERY_STRING_SCHEMA = WithJsonSchema({"type": "string"})


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    min_score: Fraction | None = Field(
        None, description="Confidence threshold. Default: the model card's, usually 0.3."
    )
    class_min_scores: Annotated[dict[str, Fraction], _QUERY_STRING_SCHEMA] = Field(
        default_factory=dict,
        description="Confidence thresholds by class, which override min_score: "
        "`person:0.6,car:0.4`. Default: the model card's, unless min_score is given.",
    )
    iou: Fraction | None = Field(
        None, description="IoU threshold of NMS; 1 disables NMS. Default: the model card's."
    )
    max_detections: int = Field(
        MAX_DETECTIONS, ge=1, description="Maximum number of detections per image."
    )
    classes: list[str] = Field(
        [],
        description="Labels to keep, repeated or comma-separated. A number that is not a label is "
        "a class id. Default: all.",
    )
    class_ids: list[Annotated[int, Field(ge=NO_CLASS_ID)]] = Field(
        [], description="Additional class ids to keep, repeated or comma-separated. Never labels."
    )
    across_classes: bool = Field(
        False, description="Class-agnostic NMS: boxes of different classes suppress each other."
    )
    tile: int | None = Field(
        None, ge=64, description="Sliced inference: also run overlapping tiles of this size, in px."
    )
    roi: Annotated[tuple[int, int, int, int] | None, _QUERY_STRING_SCHEMA] = Field(
        None,
        description="Region of interest, `x1,y1,x2,y2` in px. Only this crop is run, and boxes are "
        "in the whole image's pixels. Default: the whole image.",
    )
    page: int | None = Field(
        None, ge=0, description="The page of a multi-page TIFF, counted from 0. Default: 0."
    )

    @field_validator("class_ids", mode="before")
    @classmethod
    def _split_at_commas(cls, value: object) -> list[str]:
        entries = value if isinstance(value, list) else [value]
        return [part for entry in entries for part in str(entry).split(",") if part.strip()]

    @field_validator("class_min_scores", mode="before")
    @classmethod
    def _parse_class_min_scores(cls, value: object) -> object:
        if isinstance(value, Mapping):
            return {
                f"{CLASS_ID_PREFIX}{key}" if isinstance(key, Integral) else key: score
                for key, score in value.items()
            }
        if not isinstance(value, str):
            return {} if value is None else value
        scores, position = {}, 0
        while position < len(value):
            if not (match := _CLASS_MIN_SCORE.match(value, position)):
                raise PydanticCustomError(
                    "class_min_scores", "expected CLASS:SCORE pairs, such as person:0.6,car:0.4"
                )
            scores[match[1].strip()], position = match[2], match.end()
        return scores

    @field_validator("roi", mode="before")
    @classmethod
    def _parse_roi(cls, value: Any) -> tuple[int, int, int, int] | None:
        if value is None:
            return None
        error = PydanticCustomError(
            "roi", "expected x1,y1,x2,y2 in pixels, with 0 <= x1 < x2 and 0 <= y1 < y2"
        )
        try:
            edges = [
                float(edge) for edge in (value.split(",") if isinstance(value, str) else value)
            ]
            x1, y1, x2, y2 = map(round, edges)
        except (TypeError, ValueError, OverflowError):
            raise error from None
        is_normalized = max(edges) <= 1  # fractions of the image's size would select one pixel
        if is_normalized or not (0 <= x1 < x2 and 0 <= y1 < y2):
            raise error
        return x1, y1, x2, y2

    @field_serializer("class_min_scores")
    def _format_class_min_scores(self, scores: dict[str, float]) -> str:
        return ",".join(f"{name}:{score}" for name, score in scores.items())

    @field_serializer("roi")
    def _format_roi(self, roi: tuple[int, int, int, int] | None) -> str | None:
        return roi and ",".join(map(str, roi))


class DetectKeywords(TypedDict, total=False):
    """`Options` as keyword arguments."""

    min_score: float | None
    class_min_scores: Mapping[str, float] | Mapping[int, float] | str | None
    iou: float | None
    max_detections: int
    classes: str | int | Iterable[str | int] | None
    across_classes: bool
    tile: int | None
    roi: Sequence[float] | str | None
    page: int | None


def parse_options(keywords: DetectKeywords) -> Options:
    fields: dict[str, object] = dict(keywords)
    classes = fields.pop("classes", None)
    if classes is not None:
        fields["classes"], fields["class_ids"] = _split_labels_and_ids(classes)
    try:
        return Options.model_validate(fields)
    except ValidationError as error:
        raise BadParameter(format_validation_error(error)) from None


def _split_labels_and_ids(classes: object) -> tuple[list[str], list[int]]:
    """Split `classes` by type: an integer is always a class id, even if a label is numeric."""
    is_collection = isinstance(classes, Iterable) and not isinstance(classes, str)
    labels, ids = [], []
    for entry in cast(Iterable[object], classes) if is_collection else [classes]:
        if not isinstance(entry, Integral):
            labels.append(str(entry))
        elif int(entry) >= 0:
            ids.append(int(entry))
        else:
            raise BadParameter(f"classes: {entry} is not a class id: expected 0 or greater.")
    if not labels and not ids:
        return [], [NO_CLASS_ID]
    return labels, ids


class Detection(BaseModel):
    label: str
    class_id: int = Field(description="Index into the model card's labels.")
    score: float
    box: tuple[float, float, float, float] = Field(
        description="x1, y1, x2, y2 in pixels of the image, after its EXIF orientation is applied."
    )
    track_id: int | None = Field(
        default=None, description="Only in a tracked video.", exclude_if=lambda id: id is None
    )


def _build_array(values: list[Any], dtype: str) -> "NDArray[Any]":
    with translate_import_errors("A result's array", "arrays"):
        import numpy as np

    return np.array(values, dtype)


class Result(BaseModel):
    model: str
    revision: str = Field(description="A prefix of the model file's SHA-256.")
    width: int
    height: int
    page: int | None = Field(
        default=None,
        description="The page, counted from 0. Only for a multi-page TIFF.",
        exclude_if=lambda page: page is None,
    )
    page_count: int = Field(
        default=1,
        description="The number of pages in the file. Omitted if 1.",
        exclude_if=lambda count: count == 1,
    )
    detections: list[Detection] = Field(description="Sorted by descending score.")
    notes: list[str] = Field(
        default=[],
        description="Warnings about assumptions or truncation. Omitted if empty.",
        exclude_if=lambda notes: not notes,
    )
    note_codes: list[str] = Field(
        default=[],
        description="A stable code for each of `notes`, in the same order. Omitted if empty.",
        exclude_if=lambda codes: not codes,
    )

    @property
    def boxes(self) -> "NDArray[np.float32]":
        """[N, 4]: x1, y1, x2, y2."""
        return _build_array([detection.box for detection in self.detections], "float32").reshape(
            -1, 4
        )

    @property
    def scores(self) -> "NDArray[np.float32]":
        return _build_array([detection.score for detection in self.detections], "float32")

    @property
    def class_ids(self) -> "NDArray[np.int64]":
        return _build_array([detection.class_id for detection in self.detections], "int64")

    @property
    def labels(self) -> "NDArray[np.str_]":
        return _build_array([detection.label for detection in self.detections], "str")

    @property
    def is_truncated(self) -> bool:
        """Whether boxes may be missing because of a limit of the model or of Peakbox."""
        codes = [note.code for note in list_notes(self)]
        return NoteCode.CANDIDATE_LIMIT in codes or len(self.detections) >= MAX_DETECTIONS

    def draw(self, image: "ImageSource", *, style: DrawStyle = "boxes") -> "Image.Image":
        """Return an EXIF-oriented copy of the input `image`, its detections boxed or blurred."""
        if style not in get_args(DrawStyle):
            raise BadParameter(f"style must be 'boxes' or 'blur', not {style!r}.")
        if style == "boxes":
            from peakbox.imaging.drawing import draw_on_copy

            return draw_on_copy(image, (self.width, self.height), self.detections, self.page or 0)
        with translate_import_errors("Blurring", "tools"):
            from peakbox.imaging.rendering import render_copy

        return render_copy(image, self, style)

    def to_supervision(self) -> "supervision.Detections":
        """Convert to `supervision.Detections`. Requires the `supervision` package."""
        import supervision

        ids = [detection.track_id for detection in self.detections]
        return supervision.Detections(
            tracker_id=None if None in ids else _build_array(ids, "int64"),
            xyxy=self.boxes,
            confidence=self.scores,
            class_id=self.class_ids,
            data={"class_name": self.labels},
        )


def list_notes(result: Result) -> list[Note]:
    if len(result.note_codes) == len(result.notes):
        return list(map(Note, result.note_codes, result.notes))
    return list(map(parse_legacy_note, result.notes))


def remove_notes(result: Result, code: str) -> Result:
    """Return a shallow copy of `result` without the notes that have `code`."""
    kept = [note for note in list_notes(result) if note.code != code]
    return result.model_copy(
        update={"notes": [note.text for note in kept], "note_codes": [note.code for note in kept]}
    )


class ModelInfo(BaseModel):
    name: str
    revision: str
    device: str = Field(description="The device in use: `cpu`, or `cuda:0,1`.")
    graph: str = Field(description="A description of the autotuning result.")
    # A 0.3.0 server sends neither.
    backend: str | None = Field(None, description="`onnxruntime` or `openvino`.")
    precision: str | None = Field(None, description="`fp32`, `fp16`, `bf16` or `int8`.")
    card: Card
