"""Jobs on a SeaweedFS S3 server, directly and through a proxy that injects faults."""

import http.client
import io
import json
import os
import shutil
import subprocess
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet
import pytest

from benchmarks import object_store
from benchmarks.object_store import ACCESS_KEY, BUCKET, SECRET_KEY
from peakbox.jobs import object_storage, ray_job
from peakbox.jobs.ray_crashes import CrashLog
from peakbox.jobs.sources import StreamedInputs
from tests.support.archives import build_archive, build_images
from tests.support.blobs import build_indexed_scene
from tests.support.jobs import (
    assert_one_record_per_image,
    parse_stdout_records,
    read_records,
    run_detect,
    save_images,
)
from tests.support.server import PEAKBOX

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    if not shutil.which(object_store.WEED):
        pytest.skip("needs SeaweedFS")
    with object_store.run_object_store(tmp_path_factory.mktemp("seaweedfs")) as endpoint:
        yield endpoint


@pytest.fixture
def set_endpoint(monkeypatch, tmp_path):
    def set_endpoint(endpoint):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        files = dict.fromkeys(
            ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], str(tmp_path / "aws")
        )
        for name, value in (object_store.build_environment(endpoint) | files).items():
            monkeypatch.setenv(name, value)
        object_storage._open_bucket.cache_clear()

    yield set_endpoint
    object_storage._open_bucket.cache_clear()


class Prefix:
    """A test's own part of the bucket, accessed with boto3."""

    def __init__(self, endpoint, name):
        self.client, self.name = object_store.create_client(endpoint), name
        self.url = f"s3://{BUCKET}/{name}"

    def put_objects(self, objects):
        for name, data in objects.items():
            self.client.put_object(Bucket=BUCKET, Key=f"{self.name}/{name}", Body=data)

    def put_images(self, count):
        images, boxes = build_images(self.url, count)
        self.put_objects(images)
        return boxes

    def read_object(self, name):
        return self.client.get_object(Bucket=BUCKET, Key=f"{self.name}/{name}")["Body"].read()

    def delete_object(self, name):
        self.client.delete_object(Bucket=BUCKET, Key=f"{self.name}/{name}")


@pytest.fixture
def prefix(endpoint, set_endpoint, tmp_path):
    set_endpoint(endpoint)
    return Prefix(endpoint, tmp_path.name)


@pytest.fixture
def faults(endpoint, prefix, set_endpoint):
    """Route requests through a proxy. Yield the queue of faults for each object's base name.

    The key "next page" is for a listing's continuation. An Event delays it until it is set.
    """
    faults = defaultdict(list)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_next_page = "continuation-token=" in self.path
            queue = faults["next page" if is_next_page else self.path.rpartition("/")[2]]
            fault = queue.pop(0) if queue else None
            if isinstance(fault, threading.Event):
                fault.wait()
            if fault == "disconnect":
                return
            if isinstance(fault, tuple):
                body = f"<Error><Code>{fault[1]}</Code><Key>{ACCESS_KEY}</Key></Error>".encode()
                status, headers = fault[0], [("Content-Length", len(body))]
            else:
                connection = http.client.HTTPConnection(endpoint.removeprefix("http://"))
                connection.request("GET", self.path, headers=self.headers)
                response = connection.getresponse()
                status, headers, body = response.status, response.getheaders(), response.read()
                connection.close()
            self.send_response_only(status)
            for header in headers:
                if header[0] != "Transfer-Encoding":
                    self.send_header(*header)
            self.end_headers()
            self.wfile.write(body[:100] if fault == "truncate" else body)

    class Proxy(ThreadingHTTPServer):
        request_queue_size = 128

    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        set_endpoint(f"http://127.0.0.1:{proxy.server_port}")
        yield faults
        proxy.shutdown()


def test_prefixes_globs_and_objects(server, tmp_path, prefix, monkeypatch):
    monkeypatch.setattr(object_storage, "_PAGE_SIZE", 2)
    names = ["a.png", "may/b.png", "may/x/50% #é+.png", "mayor/d.png", "z [1]/e.png"]
    others = {"may/._b.png": b"fork", "may/clip.mp4": b"video", "may/empty/": b""}
    prefix.put_objects(dict.fromkeys(names, build_indexed_scene(0)[0]) | others)
    for pattern, expected in {
        "": names,
        "/may": names[1:3],
        "/a.png": names[:1],
        "/*.png": names[:1],
        "/ma[xy]*/?.png": [names[1], names[3]],
        "/z [1]": names[4:],
        "/z [1]/e.png": names[4:],
        "/may/**/*.png": names[1:3],
        "/may/**": names[1:3],
    }.items():
        completed = run_detect(server, tmp_path, prefix.url + pattern)
        assert completed.returncode == 0, completed.stderr
        files = sorted(record["file"] for record in parse_stdout_records(completed))
        assert files == [f"{prefix.url}/{name}" for name in expected], pattern
    assert "Skipped 1 files of other types: 1 .mp4.\n" in completed.stderr
    assert "There are no images" in run_detect(server, tmp_path, f"{prefix.url}/june").stderr


def test_results_precede_the_second_page_of_a_listing(server, prefix, faults):
    boxes = prefix.put_images(200)
    data, boxes[f"{prefix.url}/z.png"] = build_indexed_scene(0)
    with ThreadPoolExecutor(4) as pool:
        objects = [{f"{index}.txt": b""} for index in range(1000, 1900)] + [{"z.png": data}]
        list(pool.map(prefix.put_objects, objects))
    has_result = threading.Event()
    faults["next page"] = [(503, "SlowDown"), has_result]
    command = [*PEAKBOX, "detect", prefix.url, "--url", server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            first_line = process.stdout.readline()
        finally:
            has_result.set()
        records = [json.loads(line) for line in [first_line, *process.stdout]]
    assert process.returncode == 0
    assert_one_record_per_image(records, boxes)


def test_resume_follows_etags(server, tmp_path, prefix):
    boxes = prefix.put_images(4)
    arguments = [prefix.url, "-o", "out.jsonl", "--draw", "drawn"]
    assert run_detect(server, tmp_path, *arguments).returncode == 0
    first_drawing = (tmp_path / "drawn/001.jpg").read_bytes()
    data, boxes[f"{prefix.url}/001.png"] = build_indexed_scene(50)
    prefix.put_objects({"001.png": data, "002.png": prefix.read_object("002.png")})
    prefix.delete_object("003.png")

    completed = run_detect(server, tmp_path, *arguments)

    assert "Wrote 4 results to out.jsonl, 3 of them in earlier runs" in completed.stderr
    assert_one_record_per_image(read_records(tmp_path / "out.jsonl"), boxes)
    assert (tmp_path / "drawn/001.jpg").read_bytes() != first_drawing


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "zip"])
def test_remote_archives(server, tmp_path, prefix, monkeypatch, suffix):
    monkeypatch.setattr(object_storage, "_BLOCK_BYTES", 1000)
    images, boxes = build_images(f"{prefix.url}/a.{suffix}", 10)
    prefix.put_objects({f"a.{suffix}": build_archive(f"a.{suffix}", images)})
    for name in ("*", "a"):
        completed = run_detect(server, tmp_path, f"{prefix.url}/{name}.{suffix}")
        assert_one_record_per_image(parse_stdout_records(completed), boxes)


def test_transient_faults_are_retried_and_denied_objects_are_errors(
    server, tmp_path, prefix, faults
):
    boxes = prefix.put_images(6)
    faults |= {
        "000.png": [(503, "SlowDown"), (429, "TooManyRequests")],
        "001.png": ["disconnect"],
        "002.png": ["truncate"],
        "004.png": [(403, "AccessDenied")],
        "005.png": [(404, "NoSuchKey")],
    }
    assert run_detect(server, tmp_path, prefix.url, "-o", "out.jsonl").returncode == 1
    *records, denied, missing = read_records(tmp_path / "out.jsonl")
    assert not any(faults.values())
    assert_one_record_per_image(records, dict(list(boxes.items())[:4]))
    assert "403 AccessDenied" in denied["error"]["detail"]
    assert "404 NoSuchKey" in missing["error"]["detail"]
    assert ACCESS_KEY not in (tmp_path / "out.jsonl").read_text()

    assert run_detect(server, tmp_path, prefix.url, "-o", "out.jsonl").returncode == 0
    assert_one_record_per_image(read_records(tmp_path / "out.jsonl"), boxes)


@pytest.mark.parametrize("fault", ["disconnect", (503, "SlowDown")])
def test_outage_stops_the_job(server, tmp_path, prefix, faults, monkeypatch, fault):
    monkeypatch.setattr(object_storage, "RETRY_TIMEOUT_SECONDS", 0.01)
    faults |= {url.rpartition("/")[2]: [fault] * 100 for url in prefix.put_images(12)}
    assert "The object store is unavailable" in run_detect(server, tmp_path, prefix.url).stderr


@pytest.mark.parametrize("suffix", ["", "/000.png"])
def test_bad_credentials_stop_the_job(server, tmp_path, prefix, monkeypatch, suffix):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    completed = run_detect(server, tmp_path, prefix.url + suffix, "-o", "out.jsonl")
    assert "credentials were rejected (SignatureDoesNotMatch)" in completed.stderr
    assert "wrong-secret" not in completed.stderr
    assert not (tmp_path / "out.jsonl").exists()


def test_profile_supplies_credentials(server, tmp_path, prefix, monkeypatch):
    boxes = prefix.put_images(1)
    (tmp_path / "aws").write_text(
        f"[lab]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    )
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    completed = run_detect(server, tmp_path, prefix.url)
    assert_one_record_per_image(parse_stdout_records(completed), boxes)


@pytest.mark.parametrize("url", ["s3://id:hunter2@photos/a", "s3://photos/a.png?Signature=hunter2"])
def test_url_with_secret_is_rejected_without_echo(server, tmp_path, prefix, url):
    save_images(tmp_path, ["a.png"])
    for arguments in ([url], ["a.png", "-o", url]):
        stderr = run_detect(server, tmp_path, *arguments).stderr
        assert "no credentials or query" in stderr
        assert "hunter2" not in stderr


def test_output_is_uploaded_and_resumed(server, tmp_path, prefix):
    def run_job():
        return run_detect(server, tmp_path, "photos", "-o", f"{prefix.url}/out.parquet").stderr

    save_images(tmp_path, ["photos/a.png"])
    assert f"Wrote 1 results to {prefix.url}/out.parquet." in run_job()
    save_images(tmp_path, ["photos/b.png"])
    assert "1 of them in earlier runs" in run_job()
    table = pyarrow.parquet.read_table(io.BytesIO(prefix.read_object("out.parquet")))
    assert table["file"].to_pylist() == ["photos/a.png", "photos/b.png"]

    prefix.put_objects({"out.parquet": b"edited"})
    assert "already exists" in run_job()
    assert prefix.read_object("out.parquet") == b"edited"
    prefix.delete_object("out.parquet")
    assert f"Wrote 2 results to {prefix.url}/out.parquet." in run_job()


def test_ray_parts_in_a_bucket(blobs_model, prefix):
    output = ray_job.open_part_directory(f"{prefix.url}/out/", b"model", {})
    writer = ray_job.PartWriter(blobs_model.read_bytes, "cpu", {}, output, CrashLog())

    def write_parts(tasks):
        return [(task.name, writer.write_part(task)) for task in tasks]

    def run_job():
        return ray_job.write_missing_parts(StreamedInputs([prefix.url]), output, 1, write_parts)

    prefix.put_images(3)
    assert run_job() == ray_job.RayTotals(image_count=3, processed_count=3)
    prefix.put_objects({"001.png": build_indexed_scene(50)[0]})
    assert run_job() == ray_job.RayTotals(image_count=3, processed_count=1)
    (part,) = output.list_parts()
    table = pyarrow.parquet.read_table(io.BytesIO(prefix.read_object(f"out/{part.name}")))
    assert sorted(table["x1"].to_pylist()) == [0, 2, 50]
