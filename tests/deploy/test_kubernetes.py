"""The manifests built by Kustomize: schema validity and cross-references."""

import kubernetes_validate
import pytest
import yaml

from peakbox.server.config import ServerConfig
from tests.deploy.tools import DOCKER_DIRECTORY, run_program

pytestmark = pytest.mark.slow


def build_manifests(directory):
    documents = yaml.safe_load_all(
        run_program("kustomize", "build", DOCKER_DIRECTORY / "kubernetes" / directory)
    )
    return {document["kind"]: document for document in documents}


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def manifests(request):
    return build_manifests(request.param)


def get_pod_spec(manifests):
    pod = manifests["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container, {entry["name"]: entry for entry in container["env"]}


def test_manifests_match_kubernetes_schemas(manifests):
    assert len(manifests) == 4
    for document in manifests.values():
        kubernetes_validate.validate(document, kubernetes_validate.latest_version(), strict=True)


def test_manifest_cross_references_are_consistent(manifests):
    deployment = manifests["Deployment"]
    monitor = build_manifests("monitoring")["PodMonitor"]["spec"]
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    _, container, env = get_pod_spec(manifests)
    (port,), (scrape,) = container["ports"], monitor["podMetricsEndpoints"]

    assert manifests["Service"]["spec"]["selector"] == labels
    for spec in (deployment["spec"], manifests["PodDisruptionBudget"]["spec"], monitor):
        assert spec["selector"]["matchLabels"] == labels
    scale_target = manifests["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert scale_target["name"] == deployment["metadata"]["name"]
    assert manifests["Service"]["spec"]["ports"][0]["targetPort"] == scrape["port"] == port["name"]
    assert port["containerPort"] == ServerConfig.port
    key = env["PEAKBOX_API_KEY"]["valueFrom"]["secretKeyRef"]
    assert scrape["authorization"]["credentials"] == key
    assert labels[monitor["jobLabel"]] == "peakbox"  # the job in the alert rules


def test_termination_grace_period_exceeds_max_shutdown_time(manifests):
    pod, _, env = get_pod_spec(manifests)
    delay = int(env["PEAKBOX_DRAIN_DELAY"]["value"])
    assert (
        pod["terminationGracePeriodSeconds"] > ServerConfig(drain_delay=delay).max_shutdown_seconds
    )


def test_service_links_do_not_override_peakbox_port(manifests):
    pod, _, _ = get_pod_spec(manifests)
    assert pod["enableServiceLinks"] is False


def test_gpu_overlay_requests_one_gpu():
    _, container, _ = get_pod_spec(build_manifests("gpu"))
    assert container["image"] == "peakbox:cuda13"
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
