"""The training checkpoint format: a state dict and the metadata that export needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError
from torch import Tensor

from peakbox.card import (
    DEFAULT_MIN_SCORE,
    MAX_TOP_K,
    Fraction,
    FrozenModel,
    InputSpec,
    Normalization,
)
from peakbox.errors import ModelError, format_validation_error
from peakbox_models.registry import find_architecture

FORMAT = 1  # the newest supported version
_KEY = "peakbox"


class CheckpointInfo(FrozenModel):
    architecture: str
    settings: dict[str, Any] = Field(description="the keywords of the architecture's builder")
    labels: Annotated[tuple[str, ...], Field(min_length=1)]
    input: InputSpec
    normalisation: Normalization
    min_score: Fraction = DEFAULT_MIN_SCORE
    top_k: Annotated[int, Field(ge=1, le=MAX_TOP_K)] | None = None  # None: use the default

    def build_checkpoint(self, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return the checkpoint dict. Its keys are the toolkit's, so refactoring cannot change
        them.
        """
        to_checkpoint_key = find_architecture(self.architecture).to_checkpoint_key
        return {
            _KEY: {"format": FORMAT, **self.model_dump(mode="json")},
            "state_dict": {
                to_checkpoint_key(name): tensor.cpu().contiguous()
                for name, tensor in state.items()
                if not name.endswith("num_batches_tracked")
            },
        }


def read_checkpoint_info(checkpoint: Mapping[str, Any], path: Path) -> CheckpointInfo | None:
    """Return the Peakbox metadata of `checkpoint`, or None if another program wrote it."""
    if not isinstance(record := checkpoint.get(_KEY), dict):
        return None
    if record.get("format") not in range(1, FORMAT + 1):
        raise ModelError(
            f"{path.name} is a checkpoint of format {str(record.get('format'))[:20]}, and this "
            f"Peakbox reads up to {FORMAT}. Upgrade Peakbox."
        )
    try:
        return CheckpointInfo.model_validate(record)
    except ValidationError as error:
        raise ModelError(f"{path.name} is damaged: {format_validation_error(error)}.") from error
