"""Matching a run's input files and image directories with those of the stored job."""

import os
from collections.abc import Mapping
from pathlib import Path

from peakbox.errors import BadParameter
from peakbox.jobs.inputs import Inputs, is_within, resolve_path
from peakbox.jobs.rendering import ImageKind, is_video_output
from peakbox.jobs.resume.migration import get_last_change_time, migrate_job
from peakbox.jobs.resume.output import JobOutput, validate_absent_or_empty
from peakbox.jobs.resume.relocation import apply_relocation, find_relocation, update_output_path
from peakbox.records import needs_retry


def resume_files(output: JobOutput, inputs: Inputs, is_watching: bool) -> None:
    """Apply any relocation and migration to the state, and verify that `inputs` match it."""
    written_at = get_last_change_time(output.journal.path)
    output.enable_checksums()
    if relocation := find_relocation(output, inputs):
        apply_relocation(output, relocation)
    if is_watching:
        follow_symlinked_root(output, inputs)
    # A watched directory may have been emptied between runs.
    is_same_watch_root = is_watching and output.manifest.root == inputs.get_root()
    if not is_same_watch_root and _has_only_other_inputs(output, inputs):
        raise output.build_input_mismatch_error()
    migrate_job(output, written_at)
    update_output_path(output)


def follow_symlinked_root(output: JobOutput, inputs: Inputs) -> None:
    """Update the root if the stored names now resolve elsewhere, as after `ln -sfn`."""
    manifest, root = output.manifest, inputs.get_root()
    if is_within(root, manifest.root) or is_within(manifest.root, root):
        return
    if is_within(next(output.signatures.iter_files(manifest.directory), root), root):
        if manifest.versions_root == manifest.root:
            manifest.versions_root = root
        manifest.root = root
        output.save_manifest()


def register_inputs(
    output: JobOutput,
    inputs: Inputs,
    draw: Path | None,
    style: str,
    image_directories: Mapping[Path, ImageKind],
) -> None:
    """Record this run's input root and image directories in the manifest."""
    manifest = output.manifest
    root = os.path.commonpath([manifest.root, inputs.get_root()])
    if root != manifest.root and (manifest.draw_folders or output.is_directory):
        raise BadParameter(
            f"This job's per-image outputs mirror {manifest.root}, but some inputs are outside "
            "that directory. Use a separate output for them."
        )
    manifest.root = root
    if draw is not None and draw.resolve() == output.path:
        raise BadParameter(f"--draw and -o must be different paths, but both are {draw}.")
    if draw is not None and is_video_output(draw):
        output.validate_unmodified(draw)
        if manifest.video_styles.get(str(draw.resolve()), "boxes") != style:
            draw.unlink(missing_ok=True)  # so that it is rendered again
            manifest.video_styles[str(draw.resolve())] = style
    for directory, kind in image_directories.items():
        _register_image_directory(output, directory.resolve(), kind)
    output.save_manifest()


def _register_image_directory(output: JobOutput, directory: Path, kind: str) -> None:
    """Keep one kind of image in a directory, so that a redacted one has no unredacted image."""
    manifest = output.manifest
    if directory == output.path:
        raise BadParameter(f"--crops and -o must be different paths, but both are {directory}.")
    previous_kind = manifest.list_image_directories().get(directory)
    if previous_kind is None:
        validate_absent_or_empty(directory)
        manifest.draw_folders.append(str(directory))
    elif previous_kind != kind and directory.exists() and any(directory.iterdir()):
        option = "--crops" if previous_kind == "crops" else f"--draw-style {previous_kind}"
        raise BadParameter(f"{directory} was written with {option}. Choose another directory.")
    manifest.draw_kinds[str(manifest.draw_folders.index(str(directory)))] = kind


def _has_only_other_inputs(output: JobOutput, inputs: Inputs) -> bool:
    has_results = False
    for record in output.journal.read():
        if resolve_path(record["file"], output.manifest.directory) in inputs.files:
            return False
        has_results |= not needs_retry(record)
    return has_results
