"""The model card: the metadata that the service needs, stored as JSON in the model file."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from peakbox.card_migrations import migrate_card

FORMAT_VERSION = 3  # The version that is written, unless the card needs a later one.
CLASS_MIN_SCORES_FORMAT = 4  # Format 3 readers would ignore `class_min_scores` and `batchable`.
MAX_FORMAT_VERSION = 4  # This and all earlier versions are read.
METADATA_KEY = "peakbox"
MAX_SIDE = 4096
MAX_TOP_K = 10_000
DEFAULT_MIN_SCORE = 0.3
MAX_BF16_AP_DROP = MAX_FP16_AP_DROP = 0.3  # In AP points (0 to 100).
AP_MIN_SCORE = 0.001  # Low, because a higher threshold truncates the PR curve.

Fraction = Annotated[float, Field(ge=0, le=1)]
SideLength = Annotated[int, Field(ge=1, le=MAX_SIDE)]
PixelValue = Annotated[int, Field(ge=0, le=255)]
Precision = Literal["fp32", "fp16", "int8"]
ChannelOrder = Literal["rgb", "bgr"]
ResizeFilter = Literal["linear", "antialias", "bicubic", "corners", "warp"]
Rounding = Literal["nearest", "floor", "short-first", "short-nearest", "short-trimmed"]


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Resize(FrozenModel):
    """How an image is resized and padded to the network's input.

    Filters: `linear` is OpenCV's bilinear resize, `antialias` and `bicubic` are Pillow's, `corners`
    is Darknet's (aligned corners), and `warp` is CenterNet's affine warp, which is subpixel and
    ignores `rounding`. `short-first` and `short-nearest` round the short side and truncate the
    long one, which is computed from the rounded short side or from the exact scale, respectively.
    `short-trimmed` is YOLOS's: `short-nearest`, with each side then scaled down to a multiple of
    `step`.

    `fit` is a letterbox. With `short-side` and `native` the input shape is dynamic: the image is
    scaled to fit the input's width and height, in either orientation (`native` never upscales).
    Each side is then padded to a multiple of `step`, minus `slack`.
    """

    mode: Literal["stretch", "fit", "short-side", "native"]
    filter: ResizeFilter = "linear"
    rounding: Rounding = "nearest"
    anchor: Literal["center", "top-left"] = "center"
    fill: tuple[PixelValue, PixelValue, PixelValue] = (0, 0, 0)
    step: SideLength = 1
    slack: Annotated[int, Field(ge=0, le=1)] = 0


class InputSpec(FrozenModel):
    width: SideLength
    height: SideLength
    resize: Resize
    smaller: tuple[tuple[SideLength, SideLength], ...] = Field(
        (), description="shape buckets (width, height) that pad or stretch some images less"
    )
    common: tuple[tuple[SideLength, SideLength], ...] = Field(
        (), description="for a dynamic shape, the (width, height) that the engine precompiles"
    )
    scales: tuple[Annotated[float, Field(gt=0, le=2)], ...] = Field(
        (), description="scale factors of multi-scale inference, whose boxes are merged"
    )

    @property
    def is_dynamic(self) -> bool:
        """Whether the input shape depends on the image's size."""
        return self.resize.mode in ("short-side", "native")

    def to_static(self, width: int, height: int) -> "InputSpec":
        """Return an input with this static shape. Dynamic modes become a letterbox."""
        resize = self.resize
        if self.is_dynamic:
            rounding = "nearest" if resize.rounding == "nearest" else "floor"
            changes = {"mode": "fit", "rounding": rounding, "step": 1, "slack": 0}
            resize = resize.model_copy(update=changes)
        return InputSpec(width=width, height=height, resize=resize)

    def list_variants(self) -> list["InputSpec"]:
        """Return one input per shape bucket, the full size first. A dynamic input comes last."""
        if self.is_dynamic:
            dynamic_input = self.model_copy(update={"common": ()})
            return [*(self.to_static(*shape) for shape in self.common), dynamic_input]
        return [self.to_static(*shape) for shape in [(self.width, self.height), *self.smaller]]


class Normalization(FrozenModel):
    """The graph's pixel normalization: reorder to `channels`, then (value / 255 - mean) / std."""

    channels: ChannelOrder = "rgb"
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[float, float, float] = (1, 1, 1)
    zero_padding: bool = Field(False, description="the padding is set to 0 after normalization")


class Nms(FrozenModel):
    """NMS parameters. A box is suppressed by a higher-scoring one of its class above `iou`."""

    kind: Literal["hard", "linear", "gaussian"] = "hard"
    iou: Fraction
    sigma: Annotated[float, Field(gt=0)] = 0.5
    floor: Fraction = Field(0.001, description="a box whose score decays below this is dropped")
    plus_one: bool = Field(False, description="a box is x2 - x1 + 1 wide")
    distance_power: float | None = Field(None, description="exponent of Darknet's distance term")
    in_input: bool = Field(False, description="boxes are compared in the input's pixels")
    ghosts: bool = Field(False, description="halve the score of a box that contains several others")
    across_classes: bool = Field(False, description="class-agnostic NMS")
    merge_power: float | None = Field(
        None,
        description="box voting: a kept box becomes the mean of the boxes that it overlaps, each "
        "weighted by score * (1 - decay factor) ** merge_power",
    )

    def with_iou(self, iou: float | None) -> "Nms":
        return self if iou is None else Nms.model_validate(self.model_dump() | {"iou": iou})


class CandidateLimit(FrozenModel):
    """A limit inside the graph that a crowded image can reach before all `top_k` rows are used.

    - `reported`: the last row is always unused, and each coordinate of its box is the highest
      score that the graph discarded.
    - `queries`: the model has `count` queries, each of which detects one object.

    Only formats 1 and 2 have the other kinds.

    - `rows`: the graph keeps `count` rows per feature map.
    - `class`: it keeps `count` rows per class.
    - `points`: it groups a fixed number of keypoints. They are probably exhausted if no row is
      below the threshold and the boxes have more than `count` distinct values of one coordinate.
    """

    kind: Literal["reported", "queries", "rows", "class", "points"]
    count: Annotated[int, Field(ge=1)] = 1
    ignores_score: bool = Field(
        False,
        description="the graph selects its `rows` by another measure. Omitted if false",
        exclude_if=lambda value: not value,
    )


class ExportCheck(FrozenModel):
    """Export's measurements: the float32 graph against PyTorch, and accuracy on real images."""

    images: int
    batch_sizes: tuple[int, ...]
    worst_head: float = Field(description="maximum error, relative to the head's largest value")
    boxes: int
    worst_box_px: float
    worst_score: float
    photos: int = Field(0, description="number of real images used for the fields below")
    ap: float | None = Field(None, description="in float32, if the images had labels")
    ap50: float | None = None
    costs_from_labels: bool = Field(False, description="if false, estimated against float32")
    precision_cost: float | None = Field(None, description="AP drop in fp16 or int8, in points")
    int8_share: float | None = Field(None, description="quantized fraction of the inner MACs")
    shape_cost: float | None = Field(None, description="AP drop with shape buckets, in points")
    # Formats 1 and 2 have these instead of the AP drops.
    agreement: float | None = Field(
        None, description="fraction of reduced-precision detections that match float32"
    )
    shape_agreement: float | None = Field(
        None, description="fraction of detections with shape buckets that match the full shape"
    )


class Card(FrozenModel):
    format: int = FORMAT_VERSION
    family: str
    architecture: str
    labels: Annotated[tuple[str, ...], Field(min_length=1)]
    class_channels: tuple[int, ...] = Field(
        (), description="each label's class index in the checkpoint (-1 for none), if they differ"
    )
    input: InputSpec
    normalisation: Normalization
    nms: Nms
    min_score: Fraction = DEFAULT_MIN_SCORE
    class_min_scores: dict[int, Fraction] = Field(
        default={},
        description="thresholds by class id, which override min_score. Omitted if empty",
        exclude_if=lambda scores: not scores,
    )
    top_k: Annotated[int, Field(ge=1, le=MAX_TOP_K)]
    flip: bool = False
    batchable: bool = Field(
        True,
        description="if false, the graph takes one image at a time. Omitted if true",
        exclude_if=bool,
    )
    cap: CandidateLimit | None = None
    precision: Precision = "fp32"
    bf16_cost: float | None = Field(
        None, description="AP drop in bfloat16 on real images, in points, if measured"
    )
    fp16_cost: float | None = Field(
        None,
        description="AP drop of a float32 file run in float16, in points, if measured",
    )
    checkpoint_sha256: str
    assumptions: tuple[str, ...] = Field(
        (),
        description="what export assumed, since the checkpoint did not record it. Omitted if empty",
        exclude_if=lambda assumptions: not assumptions,
    )
    check: ExportCheck | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: object) -> object:
        """Migrate here, since old cards come from old servers as well as from files."""
        if not isinstance(fields, dict):
            return fields
        migrated = migrate_card(fields)
        if fields.get("class_min_scores") or fields.get("batchable") is False:
            version = max(fields.get("format", 0), CLASS_MIN_SCORES_FORMAT)
            return migrated | {"format": version}
        return migrated

    @model_validator(mode="after")
    def _validate_class_ids(self) -> Self:
        if not all(0 <= class_id < len(self.labels) for class_id in self.class_min_scores):
            raise ValueError("class_min_scores has a class id that is not in labels")
        return self

    @property
    def runs_unbatched(self) -> bool:
        """Whether each image runs alone, since a batch needs one shape and a batchable graph."""
        return self.input.is_dynamic or not self.batchable

    @property
    def allows_bf16(self) -> bool:
        """Whether the engine may run the network in bfloat16 by default."""
        return self.bf16_cost is not None and self.bf16_cost <= MAX_BF16_AP_DROP
