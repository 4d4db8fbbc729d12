import os

import pytest

from peakbox.system.cores import count_usable_cores

V1 = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/app", {"pod/cpu.max": "50000 100000", "pod/app/cpu.max": "max 100000"}, 1),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f", V1 | {"cpu/cpu.cfs_quota_us": "400000"}, 4),
        ("2:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_cgroup_quota_limits_core_count(membership, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (paths | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert count_usable_cores(tmp_path) == cores
