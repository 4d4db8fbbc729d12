"""Compare default Peakbox with tuned peer servers: JPEG in, JSON out, on loopback."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.accuracy import EVALUATION_MIN_SCORE, measure_served_ap
from benchmarks.cases import CASES, MAIN_CASES, Case, choose_min_score, export_model_files
from benchmarks.chart import draw_chart
from benchmarks.comparison import Comparison, LaunchFactory, measure_startup_seconds
from benchmarks.load import RequestImage
from benchmarks.report import CaseResult, format_report, read_rows, write_rows
from peakbox import Client
from peakbox.engine.cpu.openvino_backend import has_bf16
from peakbox.engine.devices import select_device
from peakbox.engine.openvino_library import get_core, get_usable_version
from peakbox.store.model_file import read_model_file
from peakbox.system.cores import count_usable_cores

CORE_COUNT = count_usable_cores()
CLIENT_COUNT = 8 * CORE_COUNT
QUICK_CASES = ["centernet_res_18", "yolo-fastest"]
FASTAPI_PEERS = [name for name, peer in servers.PEERS.items() if peer.server == "fastapi"]
CALIBRATION_IMAGE_COUNT = 32


class CaseServers:
    """Launch configurations for one case's servers. The constructor prepares their files."""

    def __init__(self, case: Case, peers: Sequence[str], directory: Path) -> None:
        self._directory = directory
        self._peakbox_options = [] if case.bf16 else ["--no-bf16"]
        self.model, self._baseline_path = export_model_files(case, directory)
        self._quantized_path = directory / f"{case.model.name}-nncf.xml"
        self.min_score = choose_min_score(case, self.model)  # also runs Peakbox's autotuning
        on_gpu = select_device("auto").gpu_count > 0
        self._settings: dict[str, Any] = {
            "model": str(self._baseline_path),
            "card": read_model_file(self.model).card.model_dump(),
            "min_score": self.min_score,
            "reduction": case.peer_reduction,
            "provider": "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider",
        }
        self.groups = group_peers(case, peers)
        if "int8" in self.groups and not self._quantized_path.is_file():
            images = case.list_images()[-CALIBRATION_IMAGE_COUNT:]
            servers.quantize_with_nncf(self._settings, images, self._quantized_path)

    def create_peakbox_launch(self) -> servers.LaunchConfig:
        return servers.create_peakbox_launch(self.model, self.min_score, self._peakbox_options)

    def create_peer_launch(
        self, name: str, workers: int, **overrides: object
    ) -> servers.LaunchConfig:
        settings = (
            self._settings | {"workers": workers, "threads": CORE_COUNT // workers} | overrides
        )
        if servers.PEERS[name].precision == "int8":
            settings["model"] = str(self._quantized_path)
        return servers.create_peer_launch(name, settings, self._directory)

    def get_peer_launchers(self, group: str, workers: int) -> dict[str, LaunchFactory]:
        return {
            name: partial(self.create_peer_launch, name, workers) for name in self.groups[group]
        }

    def measure_ap(self, server_name: str) -> float:
        """Return the AP of "peakbox" or a peer, cached by model revision."""
        cache_path = (
            self._directory
            / f"{self.model.stem}-{read_model_file(self.model).revision}-{server_name}.ap"
        )
        if not cache_path.is_file():
            if server_name == "peakbox":
                launch = servers.create_peakbox_launch(self.model, EVALUATION_MIN_SCORE)
            else:
                launch = self.create_peer_launch(
                    server_name, CORE_COUNT, min_score=EVALUATION_MIN_SCORE
                )
            cache_path.write_text(measure_served_ap(launch))
        return float(cache_path.read_text())


def group_peers(case: Case, names: Sequence[str]) -> dict[str, list[str]]:
    """Group peers by precision. Peakbox is compared with the fastest of each group."""
    if get_usable_version() is None:
        names = [name for name in names if servers.PEERS[name].runtime != "openvino"]
    precisions = {name: servers.PEERS[name].precision for name in names}
    if not case.bf16:
        return {"default": [name for name in names if precisions[name] == "float32"]}
    groups = {"default": [n for n in names if precisions[n] != "int8" and n != "openvino-float32"]}
    if case.precision == "int8":
        groups["int8"] = [name for name in names if precisions[name] == "int8"]
    return {group: members for group, members in groups.items() if members}


def run_case(name: str, case: Case, options: argparse.Namespace) -> list[CaseResult]:
    case_servers = CaseServers(case, options.peers, options.output_directory)
    images = [RequestImage.read(path) for path in case.list_images()]
    throughput_comparison = Comparison(images, CLIENT_COUNT, options.seconds, options.rounds)
    latency_comparison = Comparison(images, 1, options.seconds / 2, options.rounds)
    rows = []
    # Each peer is tuned separately for throughput and for latency. One Peakbox server does both.
    with servers.run_server(case_servers.create_peakbox_launch(), images[0]) as peakbox_server:
        with Client(f"127.0.0.1:{peakbox_server.endpoint.port}") as client:
            (info,) = client.models()
        for group in case_servers.groups:
            row = CaseResult(
                case=name,
                group=group,
                cpu=describe_cpu(),
                graph=info.graph,
                under_load=throughput_comparison.run(
                    peakbox_server, case_servers.get_peer_launchers(group, workers=CORE_COUNT)
                ),
                single_client=latency_comparison.run(
                    peakbox_server, case_servers.get_peer_launchers(group, workers=1)
                ),
            )
            rows.append(row)
    for row in rows:
        peer_launchers = case_servers.get_peer_launchers(row.group, workers=CORE_COUNT)
        row.startup_seconds = measure_startup_seconds(
            [case_servers.create_peakbox_launch, peer_launchers[row.under_load.peer]],
            images[0],
            options.restarts,
        )
    # A case with other images, or a subset of COCO's, would repeat the AP of the model's own row.
    if options.ap and case.model.has_coco_classes and case == Case(case.model, case.precision):
        for row in rows:
            row.ap = (
                case_servers.measure_ap("peakbox"),
                case_servers.measure_ap(row.under_load.peer),
            )
    return rows


def describe_cpu() -> str:
    if get_usable_version() is None:
        return f"{CORE_COUNT} cores"
    name = get_core().get_property("CPU", "FULL_DEVICE_NAME").strip()
    return f"{CORE_COUNT} cores of {name}, {'with' if has_bf16() else 'no'} bfloat16"


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"of {', '.join(CASES)}; default: up to {list(MAIN_CASES)[-1]}")
    add("--quick", action="store_true", help="two cases, with no AP")
    add(
        "--peers",
        nargs="+",
        choices=servers.PEERS,
        default=FASTAPI_PEERS,
        help="default: on FastAPI",
    )
    add("--seconds", type=float, default=4, help="duration of each throughput measurement")
    add("--rounds", type=int, default=3)
    add("--restarts", type=int, default=3, help="timed starts of each server")
    add("--no-ap", dest="ap", action="store_false", help="measure only speed")
    add("--prepare", action="store_true", help="only create the model files")
    add(
        "--output-directory",
        type=Path,
        default=Path("build/bench"),
        help="for model files and results",
    )
    options = parser.parse_args(arguments)
    if options.quick:
        options.cases, options.ap = options.cases or QUICK_CASES, False
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    options.output_directory.mkdir(parents=True, exist_ok=True)
    results_path = options.output_directory / "results.json"
    # Other cases' rows are kept, so cases can run separately.
    rows = read_rows(results_path)
    for name in options.cases or MAIN_CASES:
        if options.prepare:
            CaseServers(CASES[name], options.peers, options.output_directory)
            continue
        case_rows = run_case(name, CASES[name], options)
        rows = [row for row in rows if row.case != name and row.case in CASES] + case_rows
        rows.sort(key=lambda row: list(CASES).index(row.case))
        write_rows(results_path, rows)
        for row in case_rows:
            print(f"{name}: {row.under_load.ratio:.2f} times {row.under_load.peer}", flush=True)
    if not options.prepare:
        print(format_report(rows))
        draw_chart(rows, options.output_directory / "throughput.svg")


if __name__ == "__main__":
    main()
