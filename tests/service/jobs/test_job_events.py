"""Storage and at-least-once delivery of events."""

import json
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

import pytest

from benchmarks.ports import find_free_port
from peakbox.video.events.log import EventLog
from tests.support.cameras import PASSWORD, MjpegCamera, serve_rtsp_camera
from tests.support.jobs import read_complete_records, read_records, run_detect, start_job, stop_job
from tests.support.receivers import Broker, Webhook, parse_events
from tests.support.server import wait_until
from tests.support.videos import get_expected_box, save_video

# The box's center moves right from x = 50, by 4 px per frame.
REGIONS = ("--line", "80,0,80,192", "--zone", "60,0,100,192")
OSCILLATING_BOXES = [get_expected_box(index) for index in (*range(16), *range(16, 0, -1))]


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def run_video_job(server, tmp_path):
    save_video(tmp_path / "clip.mp4")
    arguments = ("clip.mp4", *REGIONS, "-o", "out.jsonl")
    return lambda *options: run_detect(server, tmp_path, *arguments, *options)


def read_events(directory):
    return read_complete_records(directory / "out.jsonl.peakbox/events.jsonl")


def test_rejected_events_are_sent_once_by_the_next_run(run_video_job, tmp_path):
    with Webhook() as webhook:
        webhook.status = 500
        rejected = run_video_job("--events", webhook.url)
        webhook.status = 204
        for _ in range(2):
            assert run_video_job("--events", webhook.url).returncode == 0

    assert "are undelivered" in rejected.stderr
    assert "webhook-key" not in rejected.stderr
    assert webhook.events == read_events(tmp_path)
    entry, crossing, exit = webhook.events
    assert [event["type"] for event in webhook.events] == ["zone_entry", "crossing", "zone_exit"]
    assert len({entry["id"], crossing["id"], exit["id"]}) == 3
    expected = {"camera": "clip.mp4", "direction": "right", "track_id": 1, "label": "red"}
    assert expected.items() <= crossing.items()
    assert crossing["box"] == pytest.approx(get_expected_box(crossing["frame"]), abs=2)
    assert crossing["time"] == crossing["frame"] / 10
    assert exit["dwell_seconds"] == pytest.approx(1, abs=0.03)  # 40 px


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--events http://127.0.0.1:9 -o out.jsonl", "requires a line or a zone"),
        ("--events http://127.0.0.1:9 --line 9,0,9,9", "requires -o"),
        ("--events ftp://a:secret@127.0.0.1 --line 9,0,9,9 -o out.jsonl", "Invalid --events"),
        ("--events mqtt://a:secret/@127.0.0.1 --line 9,0,9,9 -o out.jsonl", "Invalid --events"),
        ("--events mqtt://127.0.0.1:9/a/+ --line 9,0,9,9 -o out.jsonl", "wildcards"),
        ("--events http://127.0.0.1:9 --home-assistant --line 9,0,9,9 -o out.jsonl", "MQTT"),
        ("--home-assistant", "requires --events"),
    ],
)
def test_invalid_event_options_are_rejected(server, tmp_path, options, cause):
    stderr = run_detect(server, tmp_path, "clip.mp4", *options.split()).stderr
    assert cause in stderr
    assert "secret" not in stderr


def test_outbox_survives_a_partial_line_and_is_emptied_after_delivery(tmp_path):
    path, outbox_path = tmp_path / "events.jsonl", tmp_path / "events.outbox"
    log = EventLog(path)
    log.append([{"id": 1}, {"id": 2}])  # in a run without --events
    log.create_outbox()
    assert log.read_pending(1) == [{"id": 1}]
    log.acknowledge()
    outbox_path.write_bytes(outbox_path.read_bytes() + b'{"id": ')

    log = EventLog(path)
    log.create_outbox()
    log.append([{"id": 3}])
    assert log.read_pending(9) == log.read_pending(9) == [{"id": 2}, {"id": 3}]
    log.acknowledge()
    assert log.read_pending(9) == []
    assert outbox_path.read_bytes() == b""

    events = [{"id": index} for index in range(4, 9)]
    log.append(events)
    assert EventLog(path).read_pending(9) == events
    assert len(read_complete_records(path)) == 8


@pytest.mark.parametrize("rotate", [Path.unlink, lambda path: path.write_text("")])
def test_rotating_the_log_keeps_undelivered_events(tmp_path, rotate):
    log = EventLog(tmp_path / "events.jsonl")
    log.create_outbox()
    log.append([{"id": 1}])
    rotate(log.path)
    log.append([{"id": 2}])
    assert EventLog(log.path).read_pending(9) == [{"id": 1}, {"id": 2}]
    assert read_complete_records(log.path) == [{"id": 2}]


@pytest.mark.slow
def test_stalled_webhook_blocks_no_detection_and_a_kill_loses_no_event(server, tmp_path):
    with MjpegCamera() as camera, Webhook() as webhook:
        camera.boxes = cycle(OSCILLATING_BOXES)
        job = (camera.url, *REGIONS, "--events", webhook.url, "-o", "out.jsonl")
        webhook.status = 500
        webhook.unblocked.clear()
        with start_job(tmp_path, *job, "--url", server.url):
            wait_until(lambda: webhook.request_count and len(read_events(tmp_path)) >= 4, 120)
        webhook.status = 204
        webhook.unblocked.set()
        with start_job(tmp_path, *job, "--url", server.url) as process:
            wait_until(lambda: len(webhook.events) >= 4, 120)
            stop_job(process)

    assert webhook.events == read_events(tmp_path)
    assert webhook.events[0]["timestamp"].endswith("+00:00")


@pytest.mark.slow
def test_broker_receives_events_and_discovery_after_failures(run_video_job, tmp_path):
    broker = Broker(tmp_path)
    url = f"{broker.url}/site/a"
    assert "are undelivered" in run_video_job("--events", url).stderr
    with broker.run():
        broker.receive_messages()
        for rejected_url in (url.replace("user:", "reader:"), url.replace("word", "wrong")):
            stderr = run_video_job("--events", rejected_url).stderr
            assert "Not authorized" in stderr
            assert "are undelivered" in stderr
        save_video(tmp_path / "second.mp4")
        run_video_job("second.mp4", "--events", url, "--home-assistant")
        messages, retained = broker.receive_messages(), dict(broker.receive_messages("other"))

    assert parse_events(messages) == read_events(tmp_path)
    assert len(read_events(tmp_path)) == 6
    sensors = [json.loads(retained[topic]) for topic in retained if topic.endswith("/config")]
    values = {sensor["name"]: retained[sensor["state_topic"]] for sensor in sensors}
    assert values == {
        "80,0,80,192 left": "0",
        "80,0,80,192 right": "1",
        "60,0,100,192 objects": "1",
        "60,0,100,192 occupancy": "0",
    }
    assert len({sensor["unique_id"] for sensor in sensors}) == 4
    assert sensors[0]["availability_topic"] == "site/a/status"
    assert ("site/a/status", "online") in messages
    assert retained["site/a/status"] == "offline"


@pytest.mark.heavy
def test_soak_loses_no_event_when_cameras_broker_and_job_drop_out(server, tmp_path, monkeypatch):
    broker, port = Broker(tmp_path), find_free_port()

    def wait_for_events(*names):
        start = len(read_events(tmp_path))
        wait_until(
            lambda: all(
                sum(event["camera"] == name for event in read_events(tmp_path)[start:]) >= 3
                for name in names
            ),
            300,
        )

    with MjpegCamera() as camera, ExitStack() as job_stack:
        camera.boxes = cycle(OSCILLATING_BOXES)
        cameras = {"door": camera.url, "yard": f"rtsp://admin:{PASSWORD}@127.0.0.1:{port}/camera"}
        (tmp_path / "cameras.yaml").write_text(json.dumps({"cameras": cameras}))
        monkeypatch.setenv("PEAKBOX_EVENTS", broker.url)
        job = ("--cameras", "cameras.yaml", *REGIONS, "-o", "out.jsonl", "--url", server.url)
        with broker.run():
            broker.receive_messages()
        process = job_stack.enter_context(start_job(tmp_path, *job))
        for index in range(4):
            wait_for_events("door")  # the broker and the RTSP camera are down
            with serve_rtsp_camera(tmp_path, port, cycle(OSCILLATING_BOXES)):
                wait_for_events("yard")
                camera.disconnect.set()
                if index % 2:
                    job_stack.close()  # SIGKILL, with undelivered events
                    process = job_stack.enter_context(start_job(tmp_path, *job))
                with broker.run():
                    wait_for_events("door", "yard")
        with broker.run():
            stderr = stop_job(process)
            messages = broker.receive_messages()

    stored = read_events(tmp_path)
    assert "are undelivered" not in stderr
    assert list({event["id"]: event for event in parse_events(messages)}.values()) == stored
    totals = json.loads((tmp_path / "out.jsonl.peakbox/totals.json").read_text())
    counted = sum(sum(counts.values()) for counts in totals["lines"][REGIONS[1]].values())
    # A kill can come between a frame's events and its record.
    assert 0 <= sum(event["type"] == "crossing" for event in stored) - counted <= 2
    assert {record["file"] for record in read_records(tmp_path / "out.jsonl")} == set(cameras)


@pytest.mark.slow
def test_mqtts_requires_a_trusted_certificate_for_the_host(run_video_job, tmp_path, monkeypatch):
    broker = Broker(tmp_path)
    with broker.run():
        broker.receive_messages()
        assert "self-signed certificate" in run_video_job("--events", broker.tls_url).stderr
        monkeypatch.setenv("SSL_CERT_FILE", str(broker.certificate))
        wrong_host_url = broker.tls_url.replace("127.0.0.1", "localhost")
        assert "Hostname mismatch" in run_video_job("--events", wrong_host_url).stderr
        assert "undelivered" not in run_video_job("--events", broker.tls_url).stderr
        events = parse_events(broker.receive_messages())

    assert events == read_events(tmp_path)
    assert len(events) == 3
