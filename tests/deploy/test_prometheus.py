"""The alert rules in promtool, and the shipped Prometheus configuration with a real server."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from benchmarks.ports import find_free_port
from tests.deploy.tools import (
    DOCKER_DIRECTORY,
    apply_replacements,
    find_program,
    run_daemon,
    run_program,
)
from tests.support.blobs import draw_scene, encode_image
from tests.support.server import run_server, wait_until

pytestmark = pytest.mark.slow

CONFIG = DOCKER_DIRECTORY / "prometheus/prometheus.yml"
RULES = DOCKER_DIRECTORY / "prometheus/alerts.yml"
CASES = Path(__file__).with_name("alerts_test.yml")


def test_prometheus_config_is_valid():
    run_program("promtool", "check", "config", "--syntax-only", CONFIG)


def test_alert_rules_pass_promtool_tests():
    run_program("promtool", "test", "rules", CASES)

    alerts = re.findall(r"alert: (\w+)", RULES.read_text())
    assert sorted(alerts) == sorted(re.findall(r'alertname="(\w+)"', CASES.read_text()))


def find_referenced_metrics():
    """Return the metrics that the alerts and the autoscaler reference."""
    files = [RULES, *DOCKER_DIRECTORY.glob("kubernetes/*/*.yaml")]
    return {name for file in files for name in re.findall(r"peakbox_\w+", file.read_text())}


@contextmanager
def run_prometheus(service, key, target, directory):
    """Run Prometheus as Compose does. Yield a function that lists the series' labels."""
    key_file, port = directory / "api-key", find_free_port()
    replacements = {"/tmp/api-key": key_file, "alerts.yml": RULES, "15s": "1s"}
    config = yaml.safe_load(apply_replacements(CONFIG.read_text(), replacements))
    (job,) = config["scrape_configs"]
    del job["dns_sd_configs"]  # Prometheus asks only the machine's own DNS server
    job["static_configs"] = [{"targets": [target]}]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))

    arguments = "\n".join(service["entrypoint"] + service["command"])
    replacements = {
        "/tmp/api-key": key_file,
        "$$": "$",
        "=/etc/prometheus": "=.",
        "=/prometheus": "=db",
    }
    command = [
        *apply_replacements(arguments, replacements).split("\n"),
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    path = f"{Path(find_program('prometheus')).parent}{os.pathsep}{os.environ['PATH']}"

    def query_series():
        url = f"http://127.0.0.1:{port}/api/v1/query"
        response = httpx.get(url, params={"query": '{job="peakbox"}'}, timeout=60, trust_env=False)
        series = response.json()["data"]["result"] if response.is_success else []
        return [item["metric"] for item in series]

    with run_daemon(*command, port=port, cwd=directory, env={"PATH": path, "PEAKBOX_API_KEY": key}):
        yield query_series


@pytest.mark.parametrize("key", ["", "s3cret-$HOME-'x'"], ids=["open", "with a key"])
def test_prometheus_scrapes_every_referenced_metric_and_label(blobs_model, compose, key, tmp_path):
    service, models = compose("--profile", "monitoring")["prometheus"], tmp_path / "models"
    models.mkdir()
    (models / "blobs.onnx").symlink_to(blobs_model)

    with (
        run_server(models, env={"PEAKBOX_API_KEY": key} if key else {}) as server,
        run_prometheus(service, key, server.url.removeprefix("http://"), tmp_path) as query_series,
    ):
        (models / "broken.onnx").write_bytes(b"not a model")
        server.http.post(
            "/v1/detect", content=encode_image(draw_scene()), headers={"X-API-Key": key}
        )
        wait_until(
            lambda: find_referenced_metrics() <= {series["__name__"] for series in query_series()},
            60,
        )
        labels = {label for series in query_series() for label in series}

    matched = re.findall(r'(\w+)(?:=|=~|!~)"', RULES.read_text())
    assert {*matched, *re.findall(r"\$labels\.(\w+)", RULES.read_text())} <= labels
