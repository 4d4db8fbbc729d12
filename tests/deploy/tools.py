"""Helpers that run the external programs of a deployment."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.server import wait_until
from tests.support.shared import REPOSITORY

DOCKER_DIRECTORY = REPOSITORY / "docker"


def find_program(name):
    directories = [str(REPOSITORY / "build/tools/bin"), *os.get_exec_path()]
    # Daemons such as Mosquitto are installed in sbin.
    path = os.pathsep.join(directories + [f"{item}/../sbin" for item in directories])
    return shutil.which(name, path=path) or pytest.skip(f"needs {name}; see docs/docker.md")


def run_program(name, *arguments, **options):
    command = [find_program(name), *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert finished.returncode == 0, finished.stdout[-5000:] + finished.stderr[-5000:]
    return finished.stdout


@contextmanager
def run_daemon(name, *arguments, port, **options):
    """Start a program, and yield its process once it listens on `port`."""

    def is_listening():
        assert process.poll() is None, f"{name} ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([find_program(name), *map(str, arguments)], **options) as process:
        try:
            wait_until(is_listening)
            yield process
        finally:
            process.terminate()


def apply_replacements(text, replacements):
    """Return `text` with each replacement applied. Every key must occur in it."""
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, str(new))
    return text
