"""Matching a run's cameras with those of the stored job."""

from collections.abc import Sequence

from peakbox.errors import BadParameter
from peakbox.jobs.resume.output import JobOutput
from peakbox.video.camera_config import CameraConfig
from peakbox.video.urls import redact_url


def register_cameras(output: JobOutput, configs: Sequence[CameraConfig]) -> None:
    """Add the cameras to the manifest. A stored job must have at least one of them."""
    manifest = output.manifest
    stored = manifest.cameras
    first_record = None if stored else next(output.journal.read(), None)
    if first_record is not None:  # a version 2 job, which has one camera, or a job on files
        stored = {redact_url(first_record["file"]): manifest.camera}
    if stored and not any(config.camera.name in stored for config in configs):
        raise output.build_input_mismatch_error()

    fingerprints = dict(stored)
    for config in configs:
        camera = config.camera
        if (fingerprint := stored.get(camera.name)) is None:
            fingerprints[camera.name] = None if config.is_named else camera.create_fingerprint()
        elif not camera.matches_fingerprint(fingerprint):
            raise BadParameter(
                f"{output.path} contains results of a camera {camera.name} whose URL differs in a "
                "redacted value. Choose another path."
            )
    if first_record is not None and first_record["file"] not in stored:
        # Earlier releases did not redact the path.
        records = (
            record | {"file": redact_url(record["file"])} for record in output.journal.read()
        )
        output.journal.write_copy(records, output.journal.path, output.temporary_path)
    manifest.cameras = fingerprints
    output.save_manifest()
