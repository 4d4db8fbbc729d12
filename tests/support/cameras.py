"""Password-protected loopback cameras that show a red box."""

import base64
import json
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import repeat

import av

from tests.deploy.tools import run_daemon
from tests.support.blobs import draw_scene, encode_image
from tests.support.videos import get_expected_box, make_frame

PASSWORD = "s3cr3t-pw"
_FRAME_INTERVAL_SECONDS = 0.05


class MjpegCamera(ThreadingHTTPServer):
    """MJPEG server that sends up to `max_frames` frames, and disconnects on `disconnect`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _MjpegHandler)
        self.name = f"http://127.0.0.1:{self.server_port}/video"
        self.url = self.name.replace("//", f"//admin:{PASSWORD}@")
        self.sent_count, self.max_frames, self.box = 0, 100_000, get_expected_box(0)
        self.boxes = None  # an iterator that replaces `box` on each frame
        self.has_initial_boundary, self.edit_jpeg = True, lambda jpeg: jpeg
        self.disconnect, self.closed = threading.Event(), threading.Event()
        threading.Thread(
            target=self.serve_forever, args=(_FRAME_INTERVAL_SECONDS,), daemon=True
        ).start()

    def render_jpeg(self):
        box = next(self.boxes) if self.boxes else self.box
        return encode_image(draw_scene(red=box), "JPEG", quality=95)

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _MjpegHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        camera, credentials = self.server, base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
        if self.headers["Authorization"] != f"Basic {credentials}":
            self._send_headers(401, "WWW-Authenticate", 'Basic realm="camera"')
        elif self.path == "/snapshot.jpg":
            snapshot = encode_image(draw_scene(), "JPEG")
            self._send_headers(200, "Content-Length", len(snapshot))
            self.wfile.write(snapshot)
        else:
            self._send_headers(200, "Content-Type", "multipart/x-mixed-replace; boundary=frame")
            with suppress(OSError):
                self.wfile.write(b"--frame\r\n" * camera.has_initial_boundary)
                while (
                    not camera.closed.wait(_FRAME_INTERVAL_SECONDS)
                    and not camera.disconnect.is_set()
                ):
                    if camera.sent_count < camera.max_frames:
                        self._send_frame(camera.render_jpeg())
                        camera.sent_count += 1
            camera.disconnect.clear()

    def _send_headers(self, status, header, value):
        self.send_response(status)
        self.send_header(header, value)
        self.end_headers()

    def _send_frame(self, jpeg):
        jpeg = self.server.edit_jpeg(jpeg)
        head = f"Content-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
        self.wfile.write(head.encode() + jpeg + b"\r\n--frame\r\n")

    def log_message(self, *_):
        pass


@contextmanager
def serve_rtsp_camera(directory, port, box, **extra_settings):
    """Run MediaMTX, publish H.264 to it, and yield the stream URL. `box` may be an iterator."""
    users = [
        {"user": "any", "permissions": [{"action": "publish"}]},
        {"user": "admin", "pass": PASSWORD, "permissions": [{"action": "read"}]},
    ]
    settings = dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "authInternalUsers": users,
        "paths": {"camera": {}},
    }
    (directory / "mediamtx.yml").write_text(json.dumps(settings | extra_settings))
    address, stop = f"127.0.0.1:{port}/camera", threading.Event()
    with (
        run_daemon("mediamtx", "mediamtx.yml", port=port, cwd=directory, stdout=subprocess.DEVNULL),
        av.open(f"rtsp://{address}", "w", "rtsp", options={"rtsp_transport": "tcp"}) as container,
    ):
        options = {"tune": "zerolatency", "preset": "ultrafast", "g": "5"}
        stream = container.add_stream("libx264", 20, options=options, width=256, height=192)
        container.start_encoding()

        def publish_frames():
            for index, red in enumerate(repeat(box) if isinstance(box, tuple) else box):
                frame = av.VideoFrame.from_ndarray(make_frame(red=red), "rgb24")
                frame.pts = index
                container.mux(stream.encode(frame))
                if stop.wait(_FRAME_INTERVAL_SECONDS):
                    return

        thread = threading.Thread(target=publish_frames)
        thread.start()
        try:
            yield f"rtsp://admin:{PASSWORD}@{address}"
        finally:
            stop.set()
            thread.join()
