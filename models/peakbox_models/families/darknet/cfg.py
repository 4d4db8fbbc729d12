"""Darknet's cfg format: `[section]` lines, each followed by `key=value` lines."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from peakbox.errors import ModelError

MAX_LAYERS = 2000
_MAX_ABSOLUTE_VALUE = 100_000
_MAX_WARNINGS = 3  # per section
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_SECTION_ALIASES = {
    "conn": "connected",
    "network": "net",
    "conv": "convolutional",
    "max": "maxpool",
    "avg": "avgpool",
}


@dataclass
class Section:
    kind: str
    line: int
    options: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # errors that Darknet tolerates

    def create_error(self, message: str) -> ModelError:
        return ModelError(f"[{self.kind}] at line {self.line} of the cfg: {message}.")

    def add_warning(self, message: str) -> None:
        warning = f"[{self.kind}] at line {self.line} of the cfg: {message}, as in Darknet."
        if len(self.warnings) < _MAX_WARNINGS and warning not in self.warnings:
            self.warnings.append(warning)

    def get_string(self, key: str, default: str) -> str:
        return self.options.get(key, default)

    def get_int(self, key: str, default: int | None = None, minimum: int = 0) -> int:
        value = self._get_scalar(key, int, default)
        if value < minimum:
            raise self.create_error(f"{key}={value} must be at least {minimum}")
        return value

    def get_float(self, key: str, default: float) -> float:
        return self._get_scalar(key, float, default)

    def get_numbers[Number: (int, float)](
        self, key: str, number_type: Callable[[float], Number]
    ) -> list[Number]:
        """Parse a comma-separated list. As in Darknet, trailing characters are ignored."""
        if key not in self.options:
            raise self.create_error(f"{key} is missing")
        text = self.options[key]
        values = []
        for item in text.rstrip(",").split(","):
            match = _NUMBER_PATTERN.match(item)
            if match is None:
                raise self.create_error(
                    f"{key}={text[:60]} must be a comma-separated list of numbers"
                )
            value = float(match[0])
            if abs(value) > _MAX_ABSOLUTE_VALUE:
                raise self.create_error(
                    f"{key}={text[:60]} is out of range (limit: {_MAX_ABSOLUTE_VALUE})"
                )
            if match[0] != item or number_type(value) != value:
                self.add_warning(f"{item[:40]} in {key} is read as {number_type(value):g}")
            values.append(number_type(value))
        return values

    def _get_scalar[Number: (int, float)](
        self, key: str, number_type: Callable[[float], Number], default: Number | None
    ) -> Number:
        if key not in self.options and default is not None:
            return default
        first, *extra_values = self.get_numbers(key, number_type)
        if extra_values:
            self.add_warning(f"{key}={self.options[key][:60]} is read as {first:g}")
        return first


def parse_cfg(text: str) -> list[Section]:
    """Parse `text` into sections. The first is [net], and the rest are layers."""
    sections: list[Section] = []
    for line_number, raw_line in enumerate(text.splitlines(), 1):
        # Darknet ignores all whitespace, and a comment ends a value.
        line = "".join(re.sub(r"#.*|^\s*;.*|\s;.*", "", raw_line).split()).lower()
        if header := re.match(r"\[(\w{1,40})\]", line):
            sections.append(Section(_SECTION_ALIASES.get(header[1], header[1]), line_number))
        elif not sections or not line:
            continue
        elif line.startswith("["):
            raise ModelError(
                f"Line {line_number} of the cfg is a malformed [section] header: {raw_line[:60]!r}."
            )
        elif "=" in line:
            key, _, value = line.partition("=")
            sections[-1].options.setdefault(key, value)  # as in Darknet, the first wins
        else:
            sections[-1].add_warning(f"{raw_line.strip()[:40]!r} is not key=value, and is skipped")
    if not sections or sections[0].kind != "net":
        raise ModelError("The cfg does not start with a [net] section. Is it a Darknet cfg?")
    if len(sections) > MAX_LAYERS:
        raise ModelError(f"The cfg has {len(sections)} sections, and the limit is {MAX_LAYERS}.")
    return sections


def format_cfg(sections: list[Section]) -> str:
    return "\n".join(
        f"[{section.kind}]\n" + "".join(f"{key}={text}\n" for key, text in section.options.items())
        for section in sections
    )
