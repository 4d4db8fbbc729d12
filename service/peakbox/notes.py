"""Notes on a result. Code selects them by their code; the text is for people, and may change."""

from enum import StrEnum
from typing import NamedTuple


class NoteCode(StrEnum):
    """The values are public, in a result's `note_codes`."""

    EXTRA_BANDS = "extra_bands"
    BIT_DEPTH_INFERRED = "bit_depth_inferred"
    ALPHA_IGNORED = "alpha_ignored"
    FIRST_PAGE_ONLY = "first_page_only"  # a multi-page TIFF, and no `page` in the request
    DETECTION_LIMIT = "detection_limit"
    CANDIDATE_LIMIT = "candidate_limit"  # more candidates passed `min_score` than the graph keeps


class Note(NamedTuple):
    code: str  # a `NoteCode`, or any code of a newer server
    text: str


def parse_legacy_note(text: str) -> Note:
    """Classify a note that has no code: one from Peakbox 0.3.0, or from a job's record."""
    is_candidate_limit = "passed min_score, so boxes may be missing" in text
    return Note(NoteCode.CANDIDATE_LIMIT if is_candidate_limit else "", text)
