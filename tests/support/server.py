"""Helpers that run the real `peakbox` command in a subprocess."""

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from peakbox import Result

PEAKBOX = (sys.executable, "-m", "peakbox")


def run_peakbox(*arguments, command=PEAKBOX, env=None, **options):
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
        **options,
    )


class _PerThreadTransport(httpx.BaseTransport):
    """In a shared pool, a thread can mistake another's response for EOF, and close it."""

    def __init__(self):
        self._pools = {}

    def handle_request(self, request):
        thread = threading.get_ident()
        if thread not in self._pools:
            self._pools[thread] = httpx.HTTPTransport(verify=False)  # certificates load slowly
        return self._pools[thread].handle_request(request)

    def close(self):
        for pool in list(self._pools.values()):
            pool.close()


def create_http_client(url):
    """Create a thread-safe client for plain HTTP."""
    return httpx.Client(base_url=url, timeout=120, trust_env=False, transport=_PerThreadTransport())


@dataclass
class Server:
    url: str
    http: httpx.Client
    process: subprocess.Popen
    log_path: Path

    def get_metric(self, name):
        """Return the sum of the series that match `name`: a name prefix, and any labels."""
        prefix, _, selector = name.partition("{")
        labels = re.findall(r'\w+="[^"]*"', selector)
        return sum(
            float(line.split()[-1])
            for line in self.http.get("/metrics").text.splitlines()
            if line.startswith(prefix) and all(label in line for label in labels)
        )

    def get_log_events(self, message):
        """Return the JSON log events that have this `message`."""
        lines = self.log_path.read_text().split("\n")[:-1]
        events = [json.loads(line) for line in lines if line.startswith("{")]
        return [event for event in events if event["message"] == message]

    def wait_for_log_event(self, response, message="request"):
        """Return the log event of `response`, which the server writes asynchronously."""

        def find_events():
            request_id = response.headers["x-request-id"]
            return [
                event for event in self.get_log_events(message) if event["request_id"] == request_id
            ]

        wait_until(find_events)
        return find_events()[0]

    def detect(self, file, **query):
        return self.http.post("/v1/detect", content=file, params=query)

    @contextmanager
    def open_request(self, target, body, length=None):
        """Yield a connection with a request sent, incomplete if `length` exceeds the body's."""
        with self.connect() as connection:
            connection.sendall(build_request_header(target, length or len(body)) + body)
            yield connection

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.http.base_url.port), 60)

    def get_peak_memory_mb(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1000


@contextmanager
def run_server(*arguments, command=PEAKBOX, env=None, cwd=None):
    with tempfile.NamedTemporaryFile() as output:
        process = subprocess.Popen(
            [*command, "serve", "--port", "0", *map(str, arguments)],
            env=os.environ | {"PEAKBOX_DEVICE": "cpu"} | (env or {}),
            cwd=cwd,
            stdout=output,
            stderr=output,
        )
        try:
            log_path = Path(output.name)
            url = _wait_until_ready(process, log_path)
            with create_http_client(url) as http:
                yield Server(url, http, process, log_path)
        finally:
            process.terminate()
            process.wait(60)


@contextmanager
def run_server_with_faults(fault_directory, *arguments):
    """Run a server with fault injection; see fault_injection.py."""
    command = (sys.executable, "-P", Path(__file__).with_name("fault_injection.py"))
    env = {"FAULT_DIRECTORY": str(fault_directory), "ORT_DISABLE_TELEMETRY": "1"}
    with run_server(*arguments, "--no-rewrite", command=command, env=env) as server:
        try:
            yield server
        finally:
            (fault_directory / "hold").unlink(missing_ok=True)


def build_request_header(target, length, extra_headers=""):
    headers = f"Host: localhost\r\n{extra_headers}Content-Length: {length}\r\n"
    return f"POST {target} HTTP/1.1\r\n{headers}\r\n".encode()


def parse_result(response):
    assert response.status_code == 200, response.text
    return Result.model_validate_json(response.content)


def assert_problem(response, status, cause):
    assert response.status_code == response.json()["status"] == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert cause in response.json()["detail"]


def _wait_until_ready(process, log_path):
    deadline = time.monotonic() + 900
    while not (ready := re.search(r"Ready at (\S+)\. .*\n.*curl.*\n", log_path.read_text())):
        assert process.poll() is None, log_path.read_text()
        assert time.monotonic() < deadline, log_path.read_text()
        time.sleep(0.05)
    return ready[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def get_process(server, name):
    """Return the most recently started process with this name."""

    def list_pids():
        started = server.get_log_events("process started")
        return [event["pid"] for event in started if event["process"] == name]

    wait_until(list_pids)
    return psutil.Process(list_pids()[-1])


def connect_to_worker(server, name):
    """Return a client connected to worker `name`, by suspending the other worker."""
    other = get_process(server, {"worker 0": "worker 1", "worker 1": "worker 0"}[name])
    other.suspend()
    try:
        wait_until(lambda: other.status() == psutil.STATUS_STOPPED)
        client = httpx.Client(
            base_url=server.url,
            timeout=120,
            limits=httpx.Limits(keepalive_expiry=None),
            trust_env=False,
        )
        assert client.get("/readyz").status_code == 200
        return client
    finally:
        other.resume()


def compute_revision(data):
    return hashlib.sha256(data).hexdigest()[:12]


def have_exited(processes):
    try:
        return all(
            not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
            for process in processes
        )
    except psutil.NoSuchProcess:  # a process exited between the two calls
        return have_exited(processes)
