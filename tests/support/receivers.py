"""Loopback receivers of events: a webhook, and a Mosquitto broker."""

import getpass
import json
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.ports import find_free_port
from tests.deploy.tools import find_program, run_daemon, run_program

BROKER_PASSWORD = "p@ss/word"


class Webhook(ThreadingHTTPServer):
    """Responds with `status` once `unblocked` is set, and keeps the events that it accepts."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WebhookHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook/webhook-key"
        self.status, self.events, self.request_count = 204, [], 0
        self.unblocked = threading.Event()
        self.unblocked.set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.unblocked.set()
        self.shutdown()
        self.server_close()


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        webhook, status = self.server, self.server.status
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        webhook.request_count += 1
        webhook.unblocked.wait()
        if status == 204:
            webhook.events.append(event)
        self.send_response_only(status)
        self.end_headers()


class Broker:
    """A persistent Mosquitto, where `user` may publish and `reader` may only subscribe."""

    def __init__(self, directory):
        self._directory, self._port = directory / "broker", find_free_port()
        self.url = f"mqtt://user:p%40ss%2Fword@127.0.0.1:{self._port}"
        tls_port, self.certificate = find_free_port(), self._directory / "server.crt"
        self.tls_url = f"mqtts://user:p%40ss%2Fword@127.0.0.1:{tls_port}"
        self._directory.mkdir()
        request = (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=broker "
            "-addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.crt"
        )
        run_program("openssl", *request.split(), cwd=self._directory)
        (self._directory / "passwords").write_text(
            f"user:{BROKER_PASSWORD}\nreader:{BROKER_PASSWORD}\n"
        )
        (self._directory / "acl").write_text("user user\ntopic #\nuser reader\ntopic read #\n")
        run_program("mosquitto_passwd", "-U", self._directory / "passwords")
        (self._directory / "mosquitto.conf").write_text(
            f"listener {tls_port} 127.0.0.1\ncertfile server.crt\nkeyfile server.key\n"
            f"listener {self._port} 127.0.0.1\nuser {getpass.getuser()}\npassword_file passwords\n"
            "acl_file acl\npersistence true\nmax_queued_messages 99999\nlog_dest none\n"
        )

    @contextmanager
    def run(self):
        with run_daemon("mosquitto", "-c", "mosquitto.conf", port=self._port, cwd=self._directory):
            yield

    def receive_messages(self, client_id="test"):
        """Return the retained (topic, payload) pairs, and those queued since the previous call."""
        login = ["-h", "127.0.0.1", "-p", str(self._port), "-u", "reader", "-P", BROKER_PASSWORD]
        session = ["-i", client_id, "-c", "-q", "1", "-t", "#", "-v", "-W", "1"]
        command = [find_program("mosquitto_sub"), *login, *session]
        output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return [tuple(line.split(" ", 1)) for line in output.splitlines()]


def parse_events(messages):
    return [json.loads(payload) for topic, payload in messages if topic.endswith("/events")]
