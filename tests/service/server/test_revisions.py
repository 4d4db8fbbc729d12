"""`revision=`, in a request, the clients, `Detector` and the CLI."""

import asyncio
import hashlib

import pytest

from peakbox import AsyncClient, Client, Detector
from peakbox.errors import BadParameter, RevisionMismatch
from tests.support.blobs import build_indexed_scene, replace_card_fields
from tests.support.jobs import read_records, run_cli_in_process
from tests.support.server import assert_problem, compute_revision, parse_result, run_server

FILE, _ = build_indexed_scene(7)
OTHER_REVISION = "0123456789ab"


def test_request_is_answered_only_by_its_revision(server, blobs_model):
    sha256 = hashlib.sha256(blobs_model.read_bytes()).hexdigest()
    for revision in (sha256[:12], sha256.upper()):
        assert parse_result(server.detect(FILE, revision=revision)).revision == sha256[:12]
    assert_problem(server.detect(FILE, revision=OTHER_REVISION), 409, sha256[:12])
    assert_problem(server.detect(FILE, revision="latest"), 422, "revision must be")
    for path in ("/v1/detect/batch", "/v1/vision/detection"):
        for revision, status in ((sha256, 200), (OTHER_REVISION, 409)):
            response = server.http.post(path, files={"image": FILE}, params={"revision": revision})
            assert response.status_code == status


def test_open_inference_route_rejects_a_pin_that_it_would_not_apply(server):
    response = server.http.post("/v2/models/blobs/infer", params={"revision": OTHER_REVISION})
    assert response.status_code == 422
    assert "revision is not read" in response.json()["error"]


def test_both_clients_raise_revision_mismatch(server):
    async def detect_asynchronously():
        async with AsyncClient(server.url, revision=OTHER_REVISION) as client:
            await client.detect(FILE)

    with pytest.raises(RevisionMismatch, match=OTHER_REVISION):
        asyncio.run(detect_asynchronously())
    with Client(server.url, revision=OTHER_REVISION) as client, pytest.raises(RevisionMismatch):
        list(client.detect_many([FILE, FILE]))


def test_detector_requires_its_revision(blobs_model):
    revision = compute_revision(blobs_model.read_bytes())
    with Detector(blobs_model, revision=revision.upper(), rewrite=False) as detector:
        assert detector.detect(FILE).revision == revision
    with pytest.raises(RevisionMismatch, match=f"{revision}, not revision {OTHER_REVISION}"):
        Detector(blobs_model, revision=OTHER_REVISION)
    with pytest.raises(BadParameter, match="revision must be"):
        Detector(blobs_model, revision="")


@pytest.mark.slow
def test_client_finds_the_replica_that_serves_its_revision(server, blobs_model, tmp_path):
    (tmp_path / "blobs.onnx").write_bytes(data := replace_card_fields(blobs_model, min_score=0.2))
    with (
        run_server(tmp_path, "--no-rewrite") as updated,
        Client([server.url, updated.url], revision=compute_revision(data)) as client,
    ):
        results = [client.info, client.detect(FILE), *client.detect_many([FILE] * 20)]
    assert {result.revision for result in results} == {compute_revision(data)}


@pytest.mark.parametrize("is_remote", [False, True])
def test_job_writes_nothing_with_another_revision(server, blobs_model, tmp_path, is_remote):
    (tmp_path / "image.png").write_bytes(FILE)
    output = tmp_path / "out.jsonl"
    target = ("--url", server.url) if is_remote else ("--model", blobs_model)
    job = ("detect", "image.png", "-o", output, *target, "--revision")
    failed = run_cli_in_process(tmp_path, *job, OTHER_REVISION)
    assert failed.returncode
    assert OTHER_REVISION in failed.stderr
    assert not output.exists()
    revision = compute_revision(blobs_model.read_bytes())
    assert run_cli_in_process(tmp_path, *job, revision).returncode == 0
    assert [record["revision"] for record in read_records(output)] == [revision]
