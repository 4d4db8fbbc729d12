"""The float16 AP drop of a known checkpoint, in files whose cards predate that field."""

import pytest

from peakbox.store.ap_drops import MEASURED_AP_DROPS, get_fp16_cost
from peakbox.store.locate import SHIPPED_MODELS
from peakbox.store.model_file import read_model_file

DETR_SHA256 = "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81"


@pytest.mark.parametrize(
    ("changes", "image_count", "expected"),
    [
        pytest.param({}, 0, 0.01, id="published settings"),
        pytest.param({"fp16_cost": 0.7}, 0, 0.7, id="own cost"),
        pytest.param({"bf16_cost": None}, 0, None, id="other settings"),
        pytest.param({}, 30, None, id="own images"),
        pytest.param({"checkpoint_sha256": "fine-tuned"}, 0, None, id="other weights"),
        pytest.param({"precision": "int8"}, 0, None, id="int8"),
    ],
)
def test_measured_ap_drop_applies_only_to_published_settings(changes, image_count, expected):
    card = read_model_file(SHIPPED_MODELS["cells-centernet"]).card
    fields = {
        "fp16_cost": None,
        "checkpoint_sha256": DETR_SHA256,
        "bf16_cost": MEASURED_AP_DROPS[DETR_SHA256].bf16_cost,
        "check": card.check.model_copy(update={"photos": image_count}),
    }
    assert get_fp16_cost(card.model_copy(update=fields | changes)) == expected
