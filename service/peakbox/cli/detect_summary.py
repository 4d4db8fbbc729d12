"""The summary that `peakbox detect` prints when it finishes."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peakbox.cli.output import print_message
from peakbox.cli.progress import print_list

if TYPE_CHECKING:
    from peakbox.jobs.inputs import Inputs
    from peakbox.jobs.summary import Summary


def print_skipped_inputs(inputs: "Inputs", accepts_videos: bool = True) -> None:
    from peakbox.jobs.inputs import VIDEO_SUFFIXES

    suffix_counts = inputs.skipped_suffixes
    if suffix_counts:
        most_common_suffixes = ", ".join(
            f"{count:,} {suffix}" for suffix, count in suffix_counts.most_common(8)
        )
        has_videos = VIDEO_SUFFIXES & suffix_counts.keys()
        hint = " To include videos, add --videos." if has_videos and accepts_videos else ""
        total = suffix_counts.total()
        print_message(f"Skipped {total:,} files of other types: {most_common_suffixes}.{hint}")
    links = inputs.skipped_symlinks
    print_list(
        f"Skipped {len(links):,} symlinked directories. To include one, pass its path:", links
    )
    print_list("Skipped these images, which a job wrote:", sorted(inputs.excluded_outputs))


def print_summary(summary: "Summary", output: Path | str | None) -> None:
    if output is not None:
        earlier = (
            f", {summary.resumed_count:,} of them in earlier runs" if summary.resumed_count else ""
        )
        print_message(f"Wrote {summary.image_count:,} results to {output}{earlier}.")
    if summary.changed_file_count:
        print_message(
            f"Reprocessed {summary.changed_file_count:,} files that had changed or had "
            "outdated results."
        )
    if summary.dropped_frame_count:
        print_message(f"Dropped {summary.dropped_frame_count:,} frames to keep up with the camera.")
    totals = summary.get_totals()
    _print_totals(totals)
    if summary.counts is not None:
        _print_source_totals(totals["sources"])
        if len(summary.counts.video_names) > 1:
            print_message(
                "Each video was tracked separately. If they are parts of one recording, add "
                "--continuous and choose a new output."
            )
        for (width, height), outside in sorted(summary.counts.find_regions_outside().items()):
            print_list(f"These lines and zones lie outside the {width} x {height} frames:", outside)

    notes = [
        f"{note} ({count:,}, the first in {summary.first_file_by_note[note]})"
        for note, count in summary.notes.most_common()
    ]
    print_list("Some results have notes:", notes)
    print_list(
        "These labels have no COCO category, so their boxes are omitted:", summary.unmatched_labels
    )
    modified_files = [
        file for file in summary.conflicting_files if file not in summary.stale_edited_labels
    ]
    print_list("These files differ from the results, and were not overwritten:", modified_files)
    print_list(
        "These corrected labels were kept, but their images have changed. Review them:",
        sorted(summary.stale_edited_labels),
    )
    print_list("Skipped these files, which --annotations does not list:", summary.unlisted_files)
    for path in summary.renamed_outputs:
        print_message(f"{output} was edited, and is kept as {path}.")
    if summary.archive_directory is not None:
        print_message(f"Results that left the output are in {summary.archive_directory}.")
    print_list("These per-image files could not be written:", summary.render_errors, "red")
    failure_heading = (
        f"{summary.failure_count:,} of {summary.image_count:,} images could not be read:"
    )
    print_list(failure_heading, summary.failures, "red", summary.failure_count)


def _print_totals(totals: dict[str, Any]) -> None:
    print_message(f"Boxes: {_format_label_counts(totals['boxes'])}")
    if "objects" not in totals:
        return
    print_message(f"Distinct objects: {_format_label_counts(totals['objects'])}")
    for name, directions in totals["lines"].items():
        for direction, crossings in directions.items():
            print_message(
                f"Crossed line {name} going {direction}: {_format_label_counts(crossings)}"
            )
    for name, zone in totals["zones"].items():
        print_message(f"Were in zone {name}: {_format_label_counts(zone['objects'])}")
        print_message(
            f"  at most {zone['most']:,} at once, at {zone['most_at']:.1f} s; "
            f"{zone['mean']:.2f} on average; {zone['now']:,} at the end"
        )


def _print_source_totals(sources: dict[str, Any]) -> None:
    rows = []
    for name, totals in sources.items():
        counts = {"objects": totals["objects"]}
        for line, directions in totals["lines"].items():
            counts |= {f"line {line} going {key}": value for key, value in directions.items()}
        counts |= {f"zone {zone}": value["objects"] for zone, value in totals["zones"].items()}
        cells = (f"{key}: {sum(value.values()):,}" for key, value in counts.items())
        rows.append(f"{name}: {'; '.join(cells)}")
    if len(rows) > 1:
        print_list("Counts by source:", rows)


def _format_label_counts(counts: Mapping[str, int]) -> str:
    if not counts:
        return "0"
    breakdown = ", ".join(f"{label} {count:,}" for label, count in counts.items())
    return f"{sum(counts.values()):,} ({breakdown})"
