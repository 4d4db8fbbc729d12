"""Goodput and memory when requests arrive at ten times the server's peak throughput."""

import argparse
import selectors
import socket
import time
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks import servers
from benchmarks.cases import CASES, choose_min_score, export_model_files
from benchmarks.load import RequestImage, run_load
from benchmarks.report import format_number, format_table

TimedResponse = tuple[int, float]  # status code, and latency in seconds


def send_open_loop(
    server: servers.RunningServer,
    images: Sequence[RequestImage],
    request_rate: float,
    seconds: float,
) -> tuple[list[TimedResponse], float]:
    """Send `request_rate` requests/s. Return the responses within `seconds`, and memory in MB.

    Each request opens a connection. Raw sockets minimize CPU use, since the server shares the
    cores.
    """
    head = f"POST {server.endpoint.path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: "
    requests = cycle([f"{head}{len(image.data)}\r\n\r\n".encode() + image.data for image in images])
    responses: list[TimedResponse] = []
    start, sent_count = time.perf_counter(), 0
    with selectors.DefaultSelector() as selector:
        while (now := time.perf_counter()) < start + seconds:
            if now >= start + sent_count / request_rate:
                connection = socket.socket()
                connection.connect(("127.0.0.1", server.endpoint.port))
                connection.sendall(next(requests))
                selector.register(connection, selectors.EVENT_READ, (connection, now))
                sent_count += 1
            for key, _ in selector.select(start + sent_count / request_rate - time.perf_counter()):
                connection, sent_at = key.data
                status = int(connection.recv(1 << 16).split(maxsplit=2)[1])
                responses.append((status, time.perf_counter() - sent_at))
                selector.unregister(connection)
                connection.close()
        memory = server.get_memory_mb()
        for key in selector.get_map().values():
            key.data[0].close()
    if sent_count < 0.98 * request_rate * seconds:
        raise RuntimeError(
            f"Sent only {sent_count / seconds:.0f} of {request_rate:.0f} requests/s."
        )
    return responses, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="centernet_res_18", choices=CASES)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--output-directory", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    case, seconds = CASES[options.case], options.seconds
    model, _ = export_model_files(case, options.output_directory)
    images = [RequestImage.read(path) for path in case.list_images()]
    with servers.run_server(
        servers.create_peakbox_launch(model, choose_min_score(case, model)), images[0]
    ) as server:
        estimated_throughput = run_load(server.endpoint, images, 8, 24).throughput
        peak_throughput = run_load(
            server.endpoint, images, 8, round(estimated_throughput * seconds)
        ).throughput
        peak_load_mb = server.get_memory_mb()
        responses, overload_mb = send_open_loop(server, images, 10 * peak_throughput, seconds)
    if unexpected_statuses := {status for status, _ in responses} - {200, 429}:
        raise RuntimeError(f"The server returned {unexpected_statuses}; expected 200 or 429.")
    goodput = sum(status == 200 for status, _ in responses) / seconds
    rejection_ms = (
        np.percentile([latency for status, latency in responses if status == 429], [50, 99]) * 1000
    )
    rows = [
        ["At its peak", format_number(peak_throughput), format_number(peak_load_mb), ""],
        [
            "At ten times that",
            format_number(goodput),
            format_number(overload_mb),
            " / ".join(map(format_number, rejection_ms)),
        ],
    ]
    print(format_table(["Load", "Images/s", "Memory, MB", "429 latency in ms, p50 / p99"], rows))


if __name__ == "__main__":
    main()
