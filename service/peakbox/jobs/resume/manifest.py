"""The job manifest, job.json: settings and paths."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from peakbox.errors import BadParameter
from peakbox.files import write_atomically
from peakbox.jobs.inputs import Inputs

VERSION = 3


@dataclass
class JobManifest:
    """The stored fields. Never rename one, and give a new one a backward-compatible default."""

    settings: dict[str, Any]  # everything that affects the results
    directory: str  # base directory of relative paths in the journal
    relative: bool  # whether the first input path was relative
    root: str  # the input directory that per-image outputs mirror
    written: bool = False  # whether the output has ever been written
    digests: list[str] = field(default_factory=list)  # SHA-256 of each file written
    draw_folders: list[str] = field(default_factory=list)
    version: int = 1
    output: str | None = None  # output path of the latest run
    moving: bool = False  # whether relocated state files still have to be renamed
    camera: str | None = None  # URL fingerprint of a version 2 camera job
    # Since version 3.
    options: dict[str, Any] | None = None  # as requested, before the model's defaults apply
    is_endless: bool = False  # a camera or --watch job, which may have several model revisions
    has_history: bool = False  # whether an endless job had a result, even if rotated since
    exported_position: list[int] | None = None  # the journal's end when the output was written
    labels: list[str] = field(default_factory=list)  # of all revisions, in order of appearance
    cameras: dict[str, str | None] = field(default_factory=dict)  # URL fingerprints, by name
    unindexed_count: int = 0  # leading records whose files an earlier version wrote
    versions_root: str | None = None  # base directory of the file versions, once watched
    # By index in `draw_folders`: "boxes" (the default), "blur" or "crops".
    draw_kinds: dict[str, str] = field(default_factory=dict)
    video_styles: dict[str, str] = field(default_factory=dict)  # by path; the default is "boxes"

    @classmethod
    def load(cls, file: Path) -> "JobManifest | None":
        if not file.exists():
            return None
        message = f"{file} is corrupt, or from a newer Peakbox version. Choose another output."
        try:
            manifest = cls(**json.loads(file.read_text()))
        except (ValueError, TypeError) as error:
            raise BadParameter(message) from error
        if manifest.version > VERSION:
            raise BadParameter(message)
        return manifest

    def save(self, file: Path) -> None:
        with write_atomically(file, file.with_suffix(".part")) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(self), indent=1))

    def list_image_directories(self) -> dict[Path, str]:
        return {
            Path(directory): self.draw_kinds.get(str(index), "boxes")
            for index, directory in enumerate(self.draw_folders)
        }

    def get_record_name(self, file: str, inputs: Inputs) -> str:
        """Return the journal's name for the canonical path `file`, from any working directory."""
        if inputs.working_directory == self.directory:
            return inputs.get_name(file)
        return os.path.relpath(file, self.directory) if self.relative else file
