"""The class names and preprocessing that RF-DETR records in an ONNX file."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from peakbox.card import Normalization, Resize
from peakbox.errors import ModelError, format_validation_error
from peakbox.label_sets import COCO_IDS
from peakbox_models.architecture import InferenceDefaults

_METADATA_KEY = "rfdetr_inference"
_MAX_CLASS_COUNT = 1_000_000


class RfDetrMetadata(BaseModel):
    """The fields of RF-DETR's `ExportMetadata` that vary between detection models."""

    model_config = ConfigDict(allow_inf_nan=False)

    task: str
    means: tuple[float, float, float] | tuple[float]
    stds: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | tuple[PositiveFloat]
    resize_antialias: bool = False
    class_id_to_name: dict[int, str]
    # The logits have one more channel, which is the background unless it has a name.
    num_classes: Annotated[int, Field(ge=0, le=_MAX_CLASS_COUNT)]

    @property
    def has_coco_ids(self) -> bool:
        return self.num_classes == COCO_IDS[-1] and set(self.class_id_to_name) == set(COCO_IDS)

    def list_labels(self) -> tuple[str, ...]:
        """Return one label per class, in channel order. An unnamed class is labeled by its ID."""
        names = self.class_id_to_name
        if self.has_coco_ids:
            return tuple(names[class_id] for class_id in COCO_IDS)
        if len(names) > self.num_classes + 1:  # COCO's names, the default for a model with none
            names = {}
        class_count = self.num_classes + (self.num_classes in names)
        return tuple(names.get(class_id) or str(class_id) for class_id in range(class_count))

    def apply_preprocessing(self, defaults: InferenceDefaults) -> InferenceDefaults:
        repeat_count = 3 if len(self.means) == 1 else 1  # a grayscale model has one value
        statistics = {"mean": self.means * repeat_count, "std": self.stds * repeat_count}
        resize = Resize(mode="stretch", filter="antialias" if self.resize_antialias else "linear")
        return replace(
            defaults,
            normalization=Normalization.model_validate(statistics),
            input=defaults.input.model_copy(update={"resize": resize}),
        )


def parse_rfdetr_metadata(metadata: Mapping[str, str]) -> RfDetrMetadata | None:
    """Parse `metadata`. Return None for files of other toolkits or older RF-DETR versions."""
    if _METADATA_KEY not in metadata:
        return None
    try:
        return RfDetrMetadata.model_validate_json(metadata[_METADATA_KEY])
    except ValidationError as error:
        raise ModelError(
            f"The file's `{_METADATA_KEY}` metadata is invalid: {format_validation_error(error)}"
        ) from error
