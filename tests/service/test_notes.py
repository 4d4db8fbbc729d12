"""Note codes, from a `Detector`, over HTTP, and in responses that lack them."""

import numpy as np
import pytest

from peakbox import Client, Detector, Result
from peakbox.notes import NoteCode
from peakbox.records import to_record_fields
from peakbox.results import remove_notes
from tests.support.blobs import draw_scene

# Verbatim from Peakbox 0.3.0.
LEGACY_LIMIT_NOTES = [
    "All 3 of the model's candidates passed min_score, so boxes may be missing. "
    "Raise min_score, use small tiles, or export with a larger --top-k.",
    "Most of the model's 100 queries passed min_score, so boxes may be missing. "
    "Use small tiles: each query finds one object, and a larger --top-k adds none.",
]


def build_result(**fields):
    return Result(model="m", revision="r", width=1, height=1, detections=[], **fields)


def test_detector_and_server_return_one_code_per_note(blobs_model, server):
    scene = draw_scene(red=(0, 0, 9, 9), green=(20, 20, 40, 40), blue=(50, 50, 90, 90))
    image = np.dstack([scene, np.zeros((192, 256), np.uint8)])
    with Detector(blobs_model, device="cpu", rewrite=False) as detector:
        result = detector.detect(image)
    with Client(server.url) as client:
        assert client.detect(image) == result

    assert result.note_codes == ["alpha_ignored", "candidate_limit"]
    filtered = remove_notes(result, NoteCode.CANDIDATE_LIMIT)
    assert (filtered.notes, filtered.note_codes) == (result.notes[:1], ["alpha_ignored"])
    assert "note_codes" not in to_record_fields(result)


def test_remove_notes_ignores_wording_and_keeps_unknown_codes():
    result = build_result(
        notes=["Reworded.", LEGACY_LIMIT_NOTES[0]], note_codes=["candidate_limit", "newer_code"]
    )
    assert remove_notes(result, NoteCode.CANDIDATE_LIMIT).notes == LEGACY_LIMIT_NOTES[:1]


@pytest.mark.parametrize("text", LEGACY_LIMIT_NOTES)
def test_remove_notes_classifies_response_without_codes(text):
    result = build_result(notes=["Another note.", text])
    assert remove_notes(result, NoteCode.CANDIDATE_LIMIT).notes == ["Another note."]
