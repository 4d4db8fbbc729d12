"""A SeaweedFS S3 server on loopback, for the benchmark and the tests."""

import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
import botocore.config
import botocore.exceptions

from benchmarks.ports import find_free_ports

_TOOLS_DIRECTORY = Path(__file__).parents[1] / "build/tools/bin"
WEED = shutil.which("weed", path=_TOOLS_DIRECTORY) or shutil.which("weed") or "weed"
BUCKET = "photos"
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"
_PORT_OPTIONS = [
    f"-{component}.port{suffix}"
    for component in ("master", "volume", "filer", "s3")
    for suffix in ("", ".grpc")
]
_START_TIMEOUT_SECONDS = 120


def build_environment(endpoint: str) -> dict[str, str]:
    """Return the variables that point a client at `endpoint`, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
        "NO_PROXY": "127.0.0.1",
    }


def create_client(endpoint: str, attempt_count: int = 5) -> Any:
    """Return a client that retries: a new server may fail writes until it can add volumes."""
    return boto3.client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=ACCESS_KEY,
        aws_secret_access_key=SECRET_KEY,
        region_name="us-east-1",
        config=botocore.config.Config(proxies={}, retries={"total_max_attempts": attempt_count}),
    )


@contextmanager
def run_object_store(directory: Path) -> Iterator[str]:
    """Yield the endpoint of a server that has the empty bucket `BUCKET`."""
    identity = {
        "name": "test",
        "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = dict(zip(_PORT_OPTIONS, find_free_ports(len(_PORT_OPTIONS)), strict=True))
    command = [
        *(WEED, f"-logdir={directory}", "server", "-s3", "-s3.config=s3.json", "-dir=."),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-master.telemetry=false"),
        *(
            "-master.peers=none",
            "-master.volumeSizeLimitMB=1000",
            "-volume.max=100",
        ),
        "-volume.minFreeSpace=0",
        *(f"{option}={port}" for option, port in ports.items()),
    ]
    endpoint = f"http://127.0.0.1:{ports['-s3.port']}"
    with (
        (directory / "server.log").open("w") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as process,
    ):
        try:
            _create_bucket(endpoint, process)
            yield endpoint
        finally:
            process.kill()
            for port in ports.values():  # SeaweedFS has no option for these paths
                for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                    path.unlink()


def _create_bucket(endpoint: str, process: subprocess.Popen[bytes]) -> None:
    client = create_client(endpoint, attempt_count=1)
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    is_created = False
    while True:
        try:
            if not is_created:
                client.create_bucket(Bucket=BUCKET)
                is_created = True
            # Writes fail until the master has allocated a volume.
            client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(1 << 20))
            client.delete_object(Bucket=BUCKET, Key="ready")
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if process.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.2)
        else:
            return
