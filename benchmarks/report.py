"""The benchmark's results as tables."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from benchmarks.comparison import ComparisonResult


class CaseResult(BaseModel):
    """One case against one group of peers."""

    case: str
    group: str
    cpu: str
    graph: str  # Peakbox's execution configuration
    under_load: ComparisonResult
    single_client: ComparisonResult
    startup_seconds: list[float] = []  # Peakbox's, and the peer's
    ap: tuple[float, float] | None = None  # Peakbox's, and the peer's

    @property
    def title(self) -> str:
        return self.case if self.group == "default" else f"{self.case}, {self.group} peers"


_RESULTS_ADAPTER = TypeAdapter(list[CaseResult])


def read_rows(path: Path) -> list[CaseResult]:
    return _RESULTS_ADAPTER.validate_json(path.read_bytes()) if path.is_file() else []


def write_rows(path: Path, rows: list[CaseResult]) -> None:
    path.write_bytes(_RESULTS_ADAPTER.dump_json(rows, indent=1))


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_report(rows: Sequence[CaseResult]) -> str:
    throughput_header = [
        "Case",
        "Peakbox",
        "Best peer",
        "Ratio",
        "1 client",
        "AP",
        "Agreement",
        "CPU",
    ]
    latency_header = [
        "Case",
        "Backend",
        "p50, 1 client",
        "p99, 1 client",
        "p99, load",
        "MB",
        "Restart, s",
    ]
    return (
        "Throughput (images/s) under load, and Peakbox's ratio to the best peer:\n\n"
        + format_table(throughput_header, [_format_throughput_row(row) for row in rows])
        + "\n\nPeakbox / the best peer, with times in ms:\n\n"
        + format_table(latency_header, [_format_latency_row(row) for row in rows])
    )


def _format_throughput_row(row: CaseResult) -> list[str]:
    load = row.under_load
    return [
        row.title,
        format_number(load.peakbox_metrics.throughput),
        f"{format_number(load.peer_metrics.throughput)}, {load.peer}",
        f"**{load.ratio:.2f}** ({load.ratios[0]:.2f} to {load.ratios[-1]:.2f})",
        f"{row.single_client.ratio:.2f}",
        "{:.2f} / {:.2f}".format(*row.ap) if row.ap else "",
        f"{load.agreement:.0%}",
        row.cpu,
    ]


def _format_latency_row(row: CaseResult) -> list[str]:
    def format_pair(result: ComparisonResult, name: str) -> str:
        return " / ".join(
            format_number(getattr(metrics, name))
            for metrics in (result.peakbox_metrics, result.peer_metrics)
        )

    single_client = [format_pair(row.single_client, name) for name in ("p50_ms", "p99_ms")]
    under_load = [format_pair(row.under_load, name) for name in ("p99_ms", "memory_mb")]
    startup = " / ".join(map(format_number, row.startup_seconds))
    return [row.title, row.graph.partition(",")[0], *single_client, *under_load, startup]
