"""Runs a Ray job from and to a bucket, twice. Needs a network namespace.

It uploads photos/ and downloads results/. Usage: python -m tests.support.ray_bucket MODEL
"""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks import object_store
from benchmarks.buckets import BUCKET_URL, upload_files
from benchmarks.object_store import BUCKET
from benchmarks.ray_cluster import run_ray_cluster
from tests.support.server import PEAKBOX


def main(model):
    for name in ("store", "results"):
        Path(name).mkdir()
    with object_store.run_object_store(Path("store").resolve()) as endpoint:
        upload_files(endpoint, list(Path("photos").iterdir()), Path())
        os.environ.update(object_store.build_environment(endpoint))  # the nodes inherit it
        arguments = [f"{BUCKET_URL}/photos/", "--model", model, "-o", f"{BUCKET_URL}/results/"]
        with run_ray_cluster(node_count=1, cpus_per_node=1) as address:
            for _ in range(2):
                subprocess.run([*PEAKBOX, "detect", *arguments, "--ray", address], check=True)
        client = object_store.create_client(endpoint)
        for item in client.list_objects_v2(Bucket=BUCKET, Prefix="results/")["Contents"]:
            client.download_file(BUCKET, item["Key"], item["Key"])


if __name__ == "__main__":
    main(*sys.argv[1:])
