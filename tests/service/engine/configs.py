"""Verification of a model file in every CPU configuration, without timing."""

import tempfile
from pathlib import Path

from peakbox.engine.cpu.autotune import CpuSearch
from peakbox.engine.cpu.backends import BACKENDS
from peakbox.engine.cpu.config import AutotuneTask
from peakbox.store.model_file import read_model_file


def create_autotune_task(model, variant=0, **changes):
    file = read_model_file(model).list_variants()[variant]
    fields = {"name": "graph", "backends": tuple(BACKENDS), "bf16": False} | changes
    return AutotuneTask(revision=file.revision, spec=file.card.input, **fields)


def assert_all_configs_match_baseline(model, variant=0):
    """Verify every configuration for the input shape at index `variant`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        search = CpuSearch(model, create_autotune_task(model, variant), Path(temporary_directory))
        for config in search.list_configs():
            search.evaluate_config(config, timed=False)
        assert search.discarded == {}, search.discarded
