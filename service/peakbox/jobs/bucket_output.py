"""An output file in a bucket. The job writes and resumes a local copy, and then uploads it."""

import hashlib
import uuid

from peakbox.errors import BadParameter
from peakbox.files import get_home_directory
from peakbox.jobs import object_storage
from peakbox.jobs.formats import FORMATS
from peakbox.jobs.formats.base import DirectoryFormat
from peakbox.video.urls import is_url

_JOB_ID_KEY = "peakbox-job"  # in the object's metadata


def open_bucket_output(
    location: str | None, format_name: str | None, is_live: bool
) -> "BucketOutput | None":
    """Return the bucket output at `location`, or None if that is a local path or stdout."""
    if location is None or not is_url(location):
        return None
    if not object_storage.is_object_url(location):
        raise BadParameter("-o must be a local path, or an s3:// URL.")
    if is_live or isinstance(FORMATS[format_name or "jsonl"], DirectoryFormat):
        raise BadParameter(
            "A bucket takes one finished file. For a camera, --watch or a directory of label "
            "files, -o must be a local path."
        )
    return BucketOutput(location)


class BucketOutput:
    def __init__(self, url: str) -> None:
        """Verify that `url` is absent or was written by this job."""
        object_storage.validate_url(url)
        name = object_storage.split_url(url)[1].rpartition("/")[2]
        if name in ("", ".", ".."):
            raise BadParameter(f"-o {url} must name one object, such as boxes.parquet.")
        self.url = url
        identity = ascii([object_storage.get_endpoint(url), url])
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._directory = get_home_directory() / "jobs" / digest
        self.path = self._directory / "output" / name
        self._id_path = self._directory / "id"
        self._uploaded_marker = self._directory / "uploaded"
        if not self._validate_owner() and self._uploaded_marker.exists():
            self.path.unlink(missing_ok=True)  # deleting a finished output restarts its job
            self._uploaded_marker.unlink()

    def upload(self) -> None:
        self._validate_owner()
        if not self._id_path.exists():
            self._id_path.write_text(uuid.uuid4().hex)
        object_storage.upload_file(self.path, self.url, {_JOB_ID_KEY: self._id_path.read_text()})
        self._uploaded_marker.touch()

    def _validate_owner(self) -> bool:
        """Return whether the object exists, and raise if another program wrote it."""
        try:
            _, metadata = object_storage.fetch_object_info(self.url)
        except object_storage.ObjectNotFoundError as error:
            if "NoSuchBucket" in str(error):
                raise
            return False
        if not self._id_path.exists() or metadata.get(_JOB_ID_KEY) != self._id_path.read_text():
            raise BadParameter(
                f"{self.url} already exists, and was modified or not written by this job on this "
                "machine. Choose another output."
            )
        return True
