"""The result record of one image or frame: a line of a job's JSON Lines output."""

from typing import Any

from peakbox.errors import BadImage, PeakboxError
from peakbox.files import UnreadableFileError
from peakbox.results import Detection, Result

# Keys: `file`; for videos `frame`, `time` and, on the final frame, `last`; for cameras also
# `timestamp`, `dropped`, `reused`; then the fields of a Result except `note_codes`, or `error`.
ResultRecord = dict[str, Any]


def to_record_fields(outcome: Result | PeakboxError) -> ResultRecord:
    if isinstance(outcome, Result):
        return outcome.model_dump(exclude={"note_codes"})
    error: ResultRecord = {"status": outcome.status, "detail": str(outcome)}
    # Only a decoding error is permanent.
    if isinstance(outcome, UnreadableFileError) or not isinstance(outcome, BadImage):
        error["retry"] = True
    return {"error": error}


def get_version_number(record: ResultRecord) -> int:
    """Return which of a watched file's successive contents the record describes, from 1."""
    return int(record.get("version", 1))


def needs_retry(record: ResultRecord) -> bool:
    return "error" in record and "retry" in record["error"]


def parse_detections(record: ResultRecord) -> list[Detection]:
    return [Detection.model_validate(detection) for detection in record.get("detections", ())]
