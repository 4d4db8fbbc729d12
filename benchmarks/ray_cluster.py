"""A Ray cluster on this machine, for the benchmark and the tests."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch


@contextmanager
def run_ray_cluster(node_count: int, cpus_per_node: int) -> Iterator[str]:
    """Yield the address of a new cluster. The network namespace must have only loopback."""
    # Ray queries cloud metadata addresses at startup, and listens on every interface.
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Ray must run in a network namespace that has only loopback.")
    with (
        tempfile.TemporaryDirectory() as home,
        patch.dict(os.environ, HOME=home, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0"),
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        import ray.cluster_utils

        cluster_class: Any = ray.cluster_utils.Cluster
        cluster = cluster_class()
        try:
            for _ in range(node_count):
                cluster.add_node(
                    num_cpus=cpus_per_node, include_dashboard=False, object_store_memory=200_000_000
                )
            yield cluster.address
        finally:
            cluster.shutdown()
