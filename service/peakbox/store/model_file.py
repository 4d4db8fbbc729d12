"""Reading a model file's name, revision and card, and writing one."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from peakbox.card import MAX_FORMAT_VERSION, METADATA_KEY, Card
from peakbox.errors import ModelError, format_validation_error
from peakbox.store.onnx_metadata import read_metadata

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class ModelFile:
    path: Path
    revision: str
    card: Card

    @property
    def name(self) -> str:
        return self.path.stem

    def list_variants(self) -> list["ModelFile"]:
        """Return a view of this file for each of its input shapes."""
        cards = [
            self.card.model_copy(update={"input": spec}) for spec in self.card.input.list_variants()
        ]
        return [replace(self, card=card) for card in cards]


def read_model_file(path: Path) -> ModelFile:
    try:
        data = path.read_bytes()
        metadata = read_metadata(data)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ModelError(
            f"{path} is not an ONNX file, or is truncated. "
            "Convert a checkpoint with `peakbox export` first."
        ) from error
    if METADATA_KEY not in metadata:
        raise ModelError(f"{path} has no Peakbox card. Create the file with `peakbox export`.")
    revision = hashlib.sha256(data).hexdigest()[:12]
    return ModelFile(path, revision, _parse_card(metadata[METADATA_KEY], path))


def write_model_file(model: "ir.Model", card: Card, path: Path) -> None:
    import onnx_ir as ir  # it imports SymPy, which would slow every start

    model.metadata_props[METADATA_KEY] = card.model_dump_json()
    ir.save(model, path)


def has_card(path: Path) -> bool:
    try:
        return METADATA_KEY in read_metadata(path.read_bytes())
    except (OSError, ValueError):
        return False


def _parse_card(text: str, path: Path) -> Card:
    try:
        fields = json.loads(text)
        # Check the version first: a newer card may lack the current fields.
        if fields["format"] > MAX_FORMAT_VERSION:
            raise ModelError(
                f"{path} is in model format {fields['format']}, and this Peakbox reads up to "
                f"format {MAX_FORMAT_VERSION}. Upgrade Peakbox."
            )
        return Card.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        cause = (
            format_validation_error(error) if isinstance(error, ValidationError) else repr(error)
        )
        raise ModelError(f"The card in {path} is invalid ({cause}). Export it again.") from error
