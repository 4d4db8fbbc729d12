"""Network isolation for Ray."""

import os
import shutil
import subprocess

import pytest


def build_loopback_prefix():
    """Return a command prefix that enters a network namespace with only loopback.

    Ray queries cloud metadata addresses at startup, and listens on every interface.
    """
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    # Ray's processes exit with the PID namespace, even if the test is killed.
    unshare = ["unshare", *as_root, "--net", "--pid", "--mount-proc", "--kill-child"]
    prefix = [*unshare, "sh", "-c", 'ip link set lo up && "$@"', "sh"]
    if shutil.which("unshare"):
        links = subprocess.run([*prefix, "ip", "-brief", "link"], capture_output=True, text=True)
        if [line.split()[0] for line in links.stdout.splitlines()] == ["lo"]:
            return prefix
    pytest.skip("needs a network namespace with nothing but loopback")
