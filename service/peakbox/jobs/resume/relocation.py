"""Following a job directory that was renamed, moved or copied."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from peakbox.jobs.inputs import Inputs, is_within, resolve_path
from peakbox.jobs.resume.checksums import compute_checksum
from peakbox.jobs.resume.manifest import JobManifest
from peakbox.jobs.resume.output import JobOutput
from peakbox.jobs.resume.signatures import get_file_signature, write_signatures
from peakbox.records import ResultRecord


@dataclass(frozen=True)
class Relocation:
    """A mapping of paths from the directory `old` to the directory `new`."""

    old: str
    new: str

    @classmethod
    def from_paths(cls, before: str, after: str) -> "Relocation":
        """Infer the relocation: /a/x/out and /b/x/out give /a to /b."""
        old, new = PurePath(before), PurePath(after)
        while old.name and old.name == new.name:
            old, new = old.parent, new.parent
        return cls(str(old), str(new))

    def map_path(self, path: str) -> str:
        if not is_within(path, self.old):
            return path
        return str(PurePath(self.new, PurePath(path).relative_to(self.old)))

    def map_record_name(self, name: str, directory: str) -> str:
        """Map a journal path. A relative one is unchanged if it still resolves to its file."""
        file, new_directory = self.map_path(resolve_path(name, directory)), self.map_path(directory)
        if resolve_path(name, new_directory) == file:
            return name
        return file if PurePath(name).is_absolute() else os.path.relpath(file, new_directory)


def find_relocation(output: JobOutput, inputs: Inputs) -> Relocation | None:
    """Return the job's relocation, if any. Equal file names alone are not evidence of one."""
    manifest, journal = output.manifest, output.journal

    def find_relocated_input(name: str, relocation: Relocation) -> str | None:
        file = resolve_path(name, manifest.directory)
        return (
            relocation.map_path(file)
            if file not in inputs.files and relocation.map_path(file) in inputs.files
            else None
        )

    for relocation in _iter_output_relocations(manifest, str(output.path), inputs):
        if any(find_relocated_input(record["file"], relocation) for record in journal.read()):
            return relocation
    if not Path(manifest.root).exists():  # only the inputs moved, if their signatures match
        relocation = Relocation.from_paths(manifest.root, inputs.get_root())
        for name, signature in output.signatures.read():
            if (file := find_relocated_input(name, relocation)) and get_file_signature(
                file
            ) == signature:
                return relocation
    return None


def apply_relocation(output: JobOutput, relocation: Relocation) -> None:
    """Rewrite the stored paths. Saving the manifest is the commit point."""
    manifest = output.manifest
    checksums = output.journal.checksums
    known_checksums = set(checksums.read() if checksums else ())

    def map_record(record: ResultRecord) -> ResultRecord:
        name = relocation.map_record_name(record["file"], manifest.directory)
        mapped = record | {"file": name}
        if checksums and mapped != record and compute_checksum(record) in known_checksums:
            checksums.append(compute_checksum(mapped))
        return mapped

    records = map(map_record, output.journal.read())
    signatures = (
        (relocation.map_record_name(name, manifest.directory), signature)
        for name, signature in output.signatures.read()
    )
    output.journal.write_copy(
        records, output.get_state_path("journal.moved"), output.temporary_path
    )
    write_signatures(signatures, output.get_state_path("stamps.moved"), output.temporary_path)
    manifest.directory = relocation.map_path(manifest.directory)
    manifest.root = relocation.map_path(manifest.root)
    manifest.versions_root = manifest.versions_root and relocation.map_path(manifest.versions_root)
    manifest.draw_folders = [relocation.map_path(directory) for directory in manifest.draw_folders]
    manifest.output, manifest.moving = str(output.path), True
    output.save_manifest()
    output.finish_relocation()


def update_output_path(output: JobOutput) -> None:
    """Follow the --draw directories, which may have moved with the output, without the inputs."""
    manifest = output.manifest
    if manifest.output is not None and manifest.output != str(output.path):
        relocation = Relocation.from_paths(manifest.output, str(output.path))
        manifest.draw_folders = [
            directory if Path(directory).exists() else relocation.map_path(directory)
            for directory in manifest.draw_folders
        ]
    manifest.output = str(output.path)


def _iter_output_relocations(
    manifest: JobManifest, output: str, inputs: Inputs
) -> Iterator[Relocation]:
    if manifest.output is not None:
        if manifest.output != output:
            yield Relocation.from_paths(manifest.output, output)
    elif not Path(manifest.root).exists():  # 0.2.0 did not store the output path
        for before, after in (
            (manifest.directory, inputs.working_directory),
            (manifest.root, inputs.get_root()),
        ):
            relocation = Relocation.from_paths(before, after)
            if before != after and is_within(output, relocation.new):
                yield relocation
