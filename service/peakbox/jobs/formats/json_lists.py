"""Streaming output of JSON arrays."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from peakbox.jobs.formats.base import JobResults


def write_records(results: JobResults, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        write_list(results.iter_records(), file)


def write_list(items: Iterable[object], file: TextIO) -> None:
    file.write("[")
    for index, item in enumerate(items):
        if index:
            file.write(",\n")
        file.write(json.dumps(item))
    file.write("]\n")
