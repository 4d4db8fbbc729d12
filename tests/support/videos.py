"""Synthetic videos with known boxes. No torch import, so any PyAV environment can run it."""

from fractions import Fraction

import av
import numpy as np

RED, GRAY = (255, 0, 0), (120, 120, 120)


def get_expected_box(frame):
    return (10 + 4 * frame, 20, 90 + 4 * frame, 80)


def make_frame(size=(256, 192), **boxes):
    colors = {"red": RED, "green": (0, 255, 0), "blue": (0, 0, 255)}
    pixels = np.full((size[1], size[0], 3), GRAY, np.uint8)
    for color, (x1, y1, x2, y2) in boxes.items():
        pixels[y1:y2, x1:x2] = colors[color]
    return pixels


def find_red_box(pixels):
    rows, columns = np.nonzero(pixels[..., 0].astype(int) - pixels[..., 1] > 128)
    return (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)


def save_video(path, frames=20, codec="mpeg4", prepare=None, times=None, encoder=None, format=None):
    """Encode `frames` at 10 fps: a list of arrays, or a frame count for a moving red box."""
    if isinstance(frames, int):
        frames = [make_frame(red=get_expected_box(index)) for index in range(frames)]
    path.parent.mkdir(exist_ok=True)
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", format, options=options) as container:
        stream = container.add_stream(codec, 10, options={"g": "5", **(encoder or {})})
        settings = stream.codec_context
        settings.height, settings.width = frames[0].shape[:2]
        settings.bit_rate, settings.thread_count = 4_000_000, 1
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = times[index] if times else index, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def find_packet_ranges(path):
    """Return the (start, end) byte offsets of each video packet, in file order."""
    with av.open(str(path)) as container:
        packets = [bytes(packet) for packet in container.demux(video=0) if packet.size]
    data, start, ranges = path.read_bytes(), 0, []
    for packet in packets:
        start = data.index(packet, start)
        ranges.append((start, start + len(packet)))
        start += len(packet)
    return ranges


def corrupt_packet(path, packet):
    start, end = find_packet_ranges(path)[packet]
    data = path.read_bytes()
    path.write_bytes(data[:start] + b"\xff" * (end - start) + data[end:])


def set_display_matrix(path, a, b, c, d):
    """Set the matrix of an MP4 track header, which starts 44 bytes after `tkhd`."""
    data = bytearray(path.read_bytes())
    start = data.index(b"tkhd") + 44
    data[start : start + 20] = (np.array([a, b, 0, c, d]) * 65536).astype(">i4").tobytes()
    path.write_bytes(data)
