"""The rows of results.jsonl, and the summary that is printed last."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.report import format_table

RESULTS_NAME = "results.jsonl"
_FAILURE_LENGTH = 360


@dataclass(frozen=True)
class Row:
    stage: str
    model: str
    check: str
    verdict: str
    detail: str
    seconds: float


def append_row(path: Path, row: Row) -> None:
    """Append `row` in one write, so that concurrent processes do not interleave rows."""
    with path.open("a") as results:
        results.write(f"{json.dumps(asdict(row))}\n")
    print(f"{'  '.join(_format_cells(row))}\n", end="", flush=True)


def read_rows(path: Path, start_index: int) -> list[Row]:
    return [Row(**json.loads(line)) for line in path.read_text().splitlines()[start_index:]]


def format_summary(rows: Sequence[Row], counted_stages: Collection[str]) -> str:
    """Format the summary, collapsing passed rows of `counted_stages` into counts."""
    counts: Counter[str] = Counter()
    listed_rows = []
    for row in sorted(rows, key=lambda row: row.stage not in counted_stages):
        if row.stage in counted_stages and row.verdict == "passed":
            counts[row.stage] += 1
        else:
            listed_rows.append(_format_cells(row))
    cells = [[stage, "", f"{count} checks", "passed", "", ""] for stage, count in counts.items()]
    return format_table(["Stage", "Model", "Check", "Verdict", "Detail", "s"], cells + listed_rows)


def _format_cells(row: Row) -> list[str]:
    detail, half = row.detail, _FAILURE_LENGTH // 2
    if row.verdict == "FAILED" and len(detail) > _FAILURE_LENGTH:
        detail = f"{detail[:half]} ... {detail[-half:]}"  # a quoted log ends with the cause
    return [row.stage, row.model, row.check, row.verdict, detail, f"{row.seconds:.0f}"]
