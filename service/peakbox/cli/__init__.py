"""The `peakbox` command. Subcommands import their dependencies lazily, so `--help` is fast."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from peakbox import __version__
from peakbox.cli.detect import detect
from peakbox.cli.evaluate import evaluate
from peakbox.cli.export import CommaSeparatedTriplesCommand, export
from peakbox.cli.inspect import inspect
from peakbox.cli.output import print_message
from peakbox.cli.pull import pull
from peakbox.cli.serve import serve
from peakbox.cli.train import train
from peakbox.errors import PeakboxError
from peakbox.extras import translate_import_errors

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
# Each subcommand's function and its required extras.
_COMMANDS: dict[str, tuple[Callable[..., None], list[str]]] = {
    "export": (export, ["cpu", "export"]),
    "pull": (pull, ["cpu"]),
    "serve": (serve, ["cpu"]),
    "detect": (detect, ["tools"]),
    "eval": (evaluate, ["tools"]),
    "inspect": (inspect, ["tools"]),
    "train": (train, ["cpu", "export"]),
}
for _name, (_function, _extras) in _COMMANDS.items():
    app.command(_name, cls=CommaSeparatedTriplesCommand if _function is export else None)(
        translate_import_errors(f"`peakbox {_name}`", *_extras)(_function)
    )


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def _handle_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train an object detector or export your own to ONNX, and serve it over HTTP."""


def main() -> None:
    # NumPy and OpenCV would each start a BLAS thread for every core of the host, and need none.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # SIGTERM raises KeyboardInterrupt, so that cleanup runs and no partial file remains.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="peakbox")
    except (PeakboxError, OSError) as error:
        print_message(f"Error: {error}", style="red")
        sys.exit(1)
