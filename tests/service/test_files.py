"""The shared directory walker, atomic write and file poller."""

import os

import pytest

from peakbox.files import walk_directory, write_atomically
from peakbox.polling import FilePoller


@pytest.mark.parametrize("temporary_name", [None, ".part"])
def test_atomic_write_syncs_content_before_rename(tmp_path, monkeypatch, temporary_name):
    path, synced = tmp_path / "out", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.read(fd, 9), path.exists())))

    with write_atomically(path, temporary_name and tmp_path / temporary_name) as temporary_path:
        temporary_path.write_text("new")

    assert synced == [(b"new", False)]
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"out": "new"}


@pytest.mark.parametrize("temporary_name", [None, ".part"])
def test_failed_atomic_write_keeps_original_and_cleans_up(tmp_path, temporary_name):
    path = tmp_path / "out"
    path.write_text("old")

    def write_and_fail():
        with write_atomically(path, temporary_name and tmp_path / temporary_name) as temporary_path:
            temporary_path.write_text("new")
            raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space") as caught:
        write_and_fail()

    assert caught.value.filename == str(path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"out": "old"}


def test_walker_yields_broken_symlinks_and_skips_linked_directories(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/image.png").touch()
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "loop.png").symlink_to("loop.png")
    skipped = []

    files = list(walk_directory(str(tmp_path), {".png"}, skipped.append))

    assert files == [str(tmp_path / "a/image.png"), str(tmp_path / "loop.png")]
    assert skipped == [str(tmp_path / "link")]


def test_poller_reports_stable_changes_until_acknowledged():
    poller = FilePoller()
    modified = [poller.poll({"a": size}).modified for size in (1, 2, 2, 2)]
    assert modified == [{}, {}, {"a": 2}, {"a": 2}]

    poller.acknowledge("a", 2)
    assert poller.poll({"a": 2}) == ({}, {})
    assert [poller.poll({}).removed for _ in range(2)] == [{}, {"a": 2}]

    poller.acknowledge_removal("a")
    assert poller.poll({}) == ({}, {})


def test_poller_waits_for_settle_seconds(monkeypatch):
    poller = FilePoller(settle_seconds=2)

    def poll_at(seconds):
        with monkeypatch.context() as patch:
            patch.setattr("time.monotonic", lambda: seconds)
            return poller.poll({"a": 1}).modified

    assert [poll_at(seconds) for seconds in (10, 11.9, 12)] == [{}, {}, {"a": 1}]
