"""Progress and problem reporting for long-running commands."""

import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta

from rich.live import Live

from peakbox.cli.output import console, print_message

_LOG_INTERVAL_SECONDS = 30
_TERMINAL_INTERVAL_SECONDS = 0.2
_MAX_LINES = 10


def track_progress[Item](items: Iterable[Item], total: int, operation: str) -> Iterator[Item]:
    """Yield `items`, updating one line on a terminal or periodically printing one to a log."""
    interval = _TERMINAL_INTERVAL_SECONDS if console.is_terminal else _LOG_INTERVAL_SECONDS
    start = time.monotonic()
    next_update = start if console.is_terminal else start + interval
    line = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    with line:
        for completed_count, item in enumerate(items, 1):
            yield item
            if (now := time.monotonic()) > next_update:
                next_update = now + interval
                text = format_progress(operation, completed_count, total, now - start)
                if console.is_terminal:
                    line.update(text, refresh=True)
                else:
                    print_message(text)


def format_progress(operation: str, completed_count: int, total: int, seconds: float) -> str:
    if not total:  # a camera stream has no total
        return f"{operation}: {completed_count:,}, {completed_count / seconds:,.1f} a second"
    total = max(total, completed_count)  # a video's header may be wrong
    throughput = completed_count / seconds
    remaining = timedelta(seconds=round((total - completed_count) / throughput))
    counts = f"{completed_count:,} of {total:,} ({completed_count / total:.0%})"
    return f"{operation}: {counts}, {throughput:,.1f} a second, {remaining} left"


def print_list(
    heading: str, lines: Sequence[str], style: str | None = None, total: int = 0
) -> None:
    """Print `heading` and the first `_MAX_LINES` of `lines`, or nothing if there are none.

    `total` is the count of lines, if `lines` has only the first ones.
    """
    if lines:
        print_message(heading, style)
        for line in lines[:_MAX_LINES]:
            print_message(f"  {line}")
        if len(lines) > _MAX_LINES:
            print_message(f"  and {(total or len(lines)) - _MAX_LINES:,} more")
