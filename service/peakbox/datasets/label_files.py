"""Parsing of class name files."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from peakbox.errors import BadParameter
from peakbox.files import MAX_TEXT_BYTES, has_suffix, read_text
from peakbox.label_sets import COCO, VOC

YAML_SUFFIXES = frozenset({".yaml", ".yml"})

_BUILTIN_NAMES = {"coco": COCO, "voc": VOC}
_NUMBERED_LINE_PATTERNS = [
    re.compile(r"(?P<number>\d{1,6})\s*[\s:,;.=]\s*(?P<name>\S.*)"),
    re.compile(r"(?P<name>.*\S)[\t:,;=] ?(?P<number>\d{1,6})"),
]


def read_class_names(source: str, count: int | None = None) -> tuple[str, ...]:
    """Read class names from `source`: `coco`, `voc`, or a text, JSON or YAML file.

    `count` is the number of classes, if known. It determines whether an empty line reserves a class
    ID, and whether a single line is one name or a delimited list.
    """
    lines = read_name_lines(source, count)
    if len(lines) == count:
        return fill_missing_names(lines)
    return tuple(name for name in remove_double_spacing(lines) if name)


def read_name_lines(source: str, count: int | None = None) -> list[str]:
    """Read names like `read_class_names`, but keep empty lines before a name as ""."""
    if source.lower() in _BUILTIN_NAMES:
        return list(_BUILTIN_NAMES[source.lower()])
    text = _read_normalized_text(Path(source))
    if not text.strip():
        raise BadParameter(f"{source} is empty: expected class names.")
    if has_suffix(source, YAML_SUFFIXES) or re.search(r"(?m)^(names|nc)\s*:", text):
        document = _parse_yaml(text, source)
        if isinstance(document, dict) and "0" not in document:
            if "names" not in document:
                raise BadParameter(f"{source} has no `names` key.")
            document = document["names"]
        return _parse_name_list(document, source)
    if text.lstrip().startswith(("[", "{")):
        try:
            return _parse_name_list(json.loads(text), source)
        except (ValueError, RecursionError) as error:
            raise BadParameter(f"{source} is not valid JSON: {error}.") from error
    return _parse_text_names(text, count)


def fill_missing_names(lines: Sequence[str]) -> tuple[str, ...]:
    """Replace each empty name with its class ID."""
    return tuple(name or str(class_id) for class_id, name in enumerate(lines))


def remove_double_spacing(lines: list[str]) -> list[str]:
    """Remove the empty lines if there is one after every name."""
    return lines[::2] if all(lines[::2]) and not any(lines[1::2]) else lines


def read_yaml(file: Path) -> dict[str, Any]:
    """Read a YAML mapping, with lowercase keys and all scalars as strings."""
    document = _parse_yaml(_read_normalized_text(file), str(file))
    if not isinstance(document, dict):
        raise BadParameter(f"{file} is not a dataset YAML file: expected `names` and `val`.")
    return document


def _read_normalized_text(file: Path) -> str:
    """Read `file`, replacing the no-break spaces of text copied from a web page."""
    return read_text(file, MAX_TEXT_BYTES).replace("\N{NO-BREAK SPACE}", " ")


def _parse_yaml(text: str, source: str) -> object:
    try:
        document = yaml.load(text, yaml.BaseLoader)  # keeps `no` and `007` as strings
    except (yaml.YAMLError, RecursionError) as error:
        raise BadParameter(f"{source} is not valid YAML: {error}.") from error
    if isinstance(document, dict):
        return {key.strip().lower(): value for key, value in document.items()}
    return document


def _parse_text_names(text: str, count: int | None) -> list[str]:
    # Spreadsheets leave separators at the ends of rows, and in empty ones.
    lines = [raw.strip().strip(" \t,;") for raw in text.splitlines() if not _is_comment(raw)]
    while lines and not lines[-1]:
        lines.pop()
    nonempty_lines = [line for line in lines if line]
    if len(nonempty_lines) == 1 and count not in (1, len(lines)):
        separator = max(",;\t", key=nonempty_lines[0].count)
        if separator in nonempty_lines[0]:
            lines = next(csv.reader(nonempty_lines, delimiter=separator, skipinitialspace=True))
    else:
        lines = _parse_numbered_names(nonempty_lines) or lines
    return [re.sub(r"""^(["'])(.*)\1$""", r"\2", line.strip()) for line in lines]


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("# ")


def _parse_numbered_names(lines: list[str]) -> list[str] | None:
    """Strip line numbers, if they are consecutive from 0 or 1 and the names are unique.

    Otherwise return None: the numbers are part of the names, as in `1 euro`.
    """
    for pattern in _NUMBERED_LINE_PATTERNS:
        names = {int(m["number"]): m["name"] for line in lines if (m := pattern.fullmatch(line))}
        valid_sequences = [list(range(first, first + len(lines))) for first in (0, 1)]
        if len(set(names.values())) == len(lines) > 1 and sorted(names) in valid_sequences:
            return [names[number] for number in sorted(names)]
    return None


def _parse_name_list(names: object, source: str) -> list[str]:
    if isinstance(names, dict):  # {"0": "cat", "1": "dog"}
        names = [names.get(str(index)) for index in range(len(names))]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise BadParameter(f"{source} must contain a list of names, or map 0, 1, 2... to names.")
    return [name.strip() for name in names]
