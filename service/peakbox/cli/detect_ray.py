"""`peakbox detect --ray`."""

from typing import Annotated

import typer

from peakbox.cli import progress
from peakbox.cli.detect_summary import print_skipped_inputs
from peakbox.cli.output import print_message
from peakbox.cli.serve import pull_if_missing
from peakbox.config import DeviceChoice
from peakbox.errors import BadParameter
from peakbox.results import DetectKeywords
from peakbox.revisions import validate_revision
from peakbox.store.locate import resolve_model_path

RayAddress = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Run on this Ray cluster (HOST:PORT or auto), and write Parquet files under -o.",
        rich_help_panel="Inference target",
    ),
]


def run_on_ray(
    address: str,
    paths: list[str],
    output_location: str | None,
    model: str | None,
    revision: str | None,
    device: DeviceChoice,
    options: DetectKeywords,
) -> None:
    from peakbox.jobs.ray_job import run_ray_job
    from peakbox.jobs.sources import StreamedInputs
    from peakbox.store.model_file import read_model_file

    if model is None or output_location is None:
        raise BadParameter("--ray requires --model, and -o with a directory or an s3:// prefix.")
    inputs = StreamedInputs(paths)
    pull_if_missing(model)
    file = read_model_file(resolve_model_path(model))
    validate_revision(file.name, file.revision, revision)
    totals = run_ray_job(
        address,
        inputs,
        output_location,
        file.path,
        device,
        options,
        progress.track_progress,
    )
    print_skipped_inputs(inputs.local, accepts_videos=False)
    print_message(
        f"{output_location} has results for {totals.image_count:,} images. "
        f"This run processed {totals.processed_count:,}."
    )
    if totals.error_count:
        print_message(f"{totals.error_count:,} could not be read: see the column `error`.", "red")
        raise typer.Exit(1)
