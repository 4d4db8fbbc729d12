"""Parsing of `--set` values, and descriptions of assumed settings."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from peakbox.errors import BadParameter
from peakbox_models.architecture import Architecture, Settings

_SEPARATORS_TO_SPACES = str.maketrans("[](),", "     ")


def parse_settings(architecture: Architecture, user_settings: Mapping[str, str]) -> dict[str, Any]:
    """Parse the architecture's settings in `user_settings`, each typed like its default."""
    defaults = architecture.default_settings
    return {
        name: _parse_value(name, user_settings[name], defaults[name])
        for name in user_settings
        if name in defaults
    }


def reject_unknown_settings(
    user_settings: Mapping[str, str], known: Collection[str], model: str
) -> None:
    for name in user_settings:
        if name not in known:
            choices = f"It has {', '.join(known)}." if known else "Omit --set."
            raise BadParameter(f"--set: {model} has no setting {name[:40]}. {choices}")


def describe_assumed_settings(settings: Settings) -> str:
    options = " ".join(f"--set {name}={_format_value(value)}" for name, value in settings.items())
    return (
        f"It was trained as in the reference implementation, with {options}. "
        "The checkpoint does not record these, so pass any that you changed."
    )


def _parse_value(name: str, text: str, default: Any) -> Any:
    try:
        if isinstance(default, bool | str):
            return TypeAdapter(type(default)).validate_python(text)
        numbers = np.array(text.translate(_SEPARATORS_TO_SPACES).split(), float).reshape(
            np.shape(default)
        )
        if not (np.isfinite(numbers) & (numbers > 0)).all():
            raise ValueError("sizes are above 0")
        return numbers.tolist()
    except ValueError as error:
        raise BadParameter(
            f"--set {name}={text[:60]} should have the form of {name}={_format_value(default)}."
        ) from error


def _format_value(value: Any) -> str:
    if isinstance(value, bool | str):
        return str(value).lower()
    return ",".join(f"{number:g}" for number in np.ravel(value))
