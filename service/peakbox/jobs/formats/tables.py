"""Tabular output: CSV, Parquet or a DataFrame.

There is one row per detection, and one per image with no detections or with an error.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peakbox.errors import PeakboxError
from peakbox.extras import build_missing_extra_error
from peakbox.jobs.formats.base import JobResults
from peakbox.records import ResultRecord, to_record_fields
from peakbox.results import Result

if TYPE_CHECKING:
    import pandas

_BOX_COLUMNS = ("x1", "y1", "x2", "y2")
_BASE_COLUMNS: dict[str, type] = {
    "file": str,
    "frame": int,
    "time": float,
    "width": int,
    "height": int,
    "label": str,
    "class_id": int,
    "score": float,
    **dict.fromkeys(_BOX_COLUMNS, float),
    "error": str,
}
_PARQUET_BATCH_ROWS = 2048  # as Python objects, which take far more memory than Arrow arrays
_BATCHES_PER_ROW_GROUP = 32


def write_csv(results: JobResults, path: Path) -> None:
    columns = _select_job_columns(results)
    # Excel needs the byte order mark to decode the file as UTF-8.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(columns)
        for row in _iter_rows(results.iter_records()):
            writer.writerow(_escape_formula(row.get(column, "")) for column in columns)


def write_parquet(results: JobResults, path: Path) -> None:
    pyarrow = import_pyarrow()
    types = {
        str: pyarrow.string(),
        int: pyarrow.int64(),
        float: pyarrow.float64(),
        datetime: pyarrow.timestamp("ms", "UTC"),
    }
    columns = _select_job_columns(results)
    schema = pyarrow.schema([(name, types[column_type]) for name, column_type in columns.items()])

    def convert_rows(rows: Sequence[ResultRecord]) -> Any:
        cells = {name: _extract_column(rows, name, columns[name]) for name in columns}
        return pyarrow.table(cells, schema)

    batches = map(convert_rows, batched(_iter_rows(results.iter_records()), _PARQUET_BATCH_ROWS))
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for row_group in batched(batches, _BATCHES_PER_ROW_GROUP):
            writer.write_table(pyarrow.concat_tables(row_group))


def import_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise build_missing_extra_error("Parquet", "pyarrow", ["tables"]) from error
    return pyarrow


def to_dataframe(results: Result | Iterable[Result | PeakboxError]) -> "pandas.DataFrame":
    """Return a DataFrame with the CSV columns, after `image`: the index in `results`."""
    try:
        import pandas
    except ImportError as error:
        raise build_missing_extra_error("A DataFrame", "pandas", ["tables"]) from error

    outcomes = [results] if isinstance(results, Result) else results
    rows = list(
        _iter_rows(
            {"image": index} | to_record_fields(outcome) for index, outcome in enumerate(outcomes)
        )
    )

    def has_values(name: str) -> bool:
        return any(row.get(name) is not None for row in rows)

    columns = {"image": int} | _select_columns(
        has_values("track_id"), has_values("timestamp"), has_values("notes")
    )
    if not has_values("frame"):  # a still image's Result has no file name
        del columns["file"], columns["frame"], columns["time"]
    types = {str: "string", int: "Int64", float: "float64", datetime: "datetime64[ms, UTC]"}
    return pandas.DataFrame(
        {
            name: pandas.Series(_extract_column(rows, name, column_type), dtype=types[column_type])
            for name, column_type in columns.items()
        }
    )


def _select_job_columns(results: JobResults) -> dict[str, type]:
    columns = _select_columns(results.is_tracked, results.is_live, results.has_notes)
    return columns | dict.fromkeys(results.optional_fields, int)


def _select_columns(is_tracked: bool, is_live: bool, has_notes: bool) -> dict[str, type]:
    columns = dict(_BASE_COLUMNS)
    if is_tracked:
        columns["track_id"] = int
    if is_live:
        columns |= {"timestamp": datetime, "dropped": int}
    if has_notes:
        columns["notes"] = str
    return columns


def _iter_rows(records: Iterable[ResultRecord]) -> Iterator[ResultRecord]:
    for record in records:
        if "notes" in record:
            record = record | {"notes": " ".join(record["notes"])}
        if "reused" in record:
            record = record | {"reused": 1}
        if "error" in record:
            yield record | {"error": record["error"]["detail"]}
        elif not record["detections"]:
            yield record
        for detection in record.get("detections", ()):
            yield record | detection | dict(zip(_BOX_COLUMNS, detection["box"], strict=True))


def _extract_column(rows: Sequence[ResultRecord], name: str, column_type: type) -> list[Any]:
    cells = [row.get(name) for row in rows]
    if column_type is str:  # Arrow requires UTF-8, and file names may not be
        return [cell and cell.encode(errors="backslashreplace").decode() for cell in cells]
    if column_type is datetime:
        return [datetime.fromisoformat(cell) if isinstance(cell, str) else cell for cell in cells]
    return cells


def _escape_formula(cell: object) -> object:
    """Prefix text that a spreadsheet would evaluate as a formula (CSV injection)."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r\n]", cell) else cell
