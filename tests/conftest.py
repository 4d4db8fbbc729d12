import os

import pytest
from hypothesis import settings

import peakbox  # noqa: F401 (switches telemetry off before any test imports ONNX Runtime)

# huggingface_hub passes this timeout to epoll, which overflows above 24 days. Some CI hosts set
# more. It is read on import, and subprocesses inherit it.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 900:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "900"

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.exported", "tests.support.mock_cuda"]

TIMEOUT_SECONDS_BY_MARKER = {"heavy": 3600, "slow": 900}  # the first match applies


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="A skipped test fails the run.")


def pytest_collection_modifyitems(items):
    for item in items:
        for marker, seconds in TIMEOUT_SECONDS_BY_MARKER.items():
            if item.get_closest_marker(marker) and not item.get_closest_marker("timeout"):
                item.add_marker(pytest.mark.timeout(seconds))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _convert_skip_to_failure((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _convert_skip_to_failure((yield), collector.config)


def _convert_skip_to_failure(report, config):
    if report.skipped and config.getoption("--fail-on-skip"):
        report.outcome = "failed"
        report.longrepr = f"Skipped under --fail-on-skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Hide the user's PEAKBOX_* variables and pulled models from the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("PEAKBOX_") and name != "PEAKBOX_TEST_DATA":
                patch.delenv(name)
        patch.setenv("PEAKBOX_HOME", str(tmp_path_factory.mktemp("home")))
        yield
