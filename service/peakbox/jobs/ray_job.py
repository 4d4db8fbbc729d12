"""A job on Ray Data. The driver lists the sources, and each actor writes whole Parquet parts."""

import hashlib
import json
import logging
import math
import os
import pickle
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched, chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from peakbox.archives import is_archive
from peakbox.config import DeviceChoice
from peakbox.errors import BadParameter, PeakboxError, SetupError
from peakbox.extras import translate_import_errors
from peakbox.jobs.object_storage import is_object_url, validate_url
from peakbox.jobs.ray_crashes import CrashLog, RemoteCrashLog, run_attempt
from peakbox.jobs.ray_parts import PartDirectory, SourceState
from peakbox.jobs.read_ahead import detect_images, read_images
from peakbox.jobs.sources import Source, StreamedInputs
from peakbox.records import ResultRecord
from peakbox.results import DetectKeywords, parse_options
from peakbox.streaming import iter_futures
from peakbox.system.tuning import tune_process
from peakbox.video.pipeline import DetectionPipeline

# The listing is submitted in windows, which bounds the driver's memory. Each restarts the actors.
_FIRST_WINDOW_SIZE, _MAX_WINDOW_SIZE = 20_000, 500_000
_MIN_PART_SIZE, _MAX_PART_SIZE = 16, 1024  # images, if they are not in an archive
_PARTS_PER_ACTOR = 8
_FOOTER_THREAD_COUNT = 32

# Wraps the finished parts, given their number and the stage name.
ProgressReporter = Callable[[Iterable[Any], int, str], Iterable[Any]]


class PartTask(NamedTuple):
    name: str
    is_update: bool
    sources: Sequence[Source]


@dataclass
class RayTotals:
    image_count: int = 0
    processed_count: int = 0  # in this run
    error_count: int = 0


class PartIndex:
    """A map from each source to its part and state, in a temporary file."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute(
            "CREATE TABLE sources (location BLOB PRIMARY KEY, part, signature, image_count, "
            "error_count) WITHOUT ROWID"
        )

    def add_states(self, part: str | None, states: dict[str, SourceState]) -> None:
        rows = ((os.fsencode(location), part, *state) for location, state in states.items())
        self._database.executemany("REPLACE INTO sources VALUES (?, ?, ?, ?, ?)", rows)

    def claim_sources(self, sources: Iterable[Source]) -> Iterator[tuple[Source, str | None]]:
        """Yield each new or changed source once, with the part that has its earlier rows."""
        self._database.execute("CREATE TABLE listed (location BLOB PRIMARY KEY) WITHOUT ROWID")
        for source in sources:
            key = (os.fsencode(source.location),)
            if not self._database.execute("INSERT OR IGNORE INTO listed VALUES (?)", key).rowcount:
                continue
            query = "SELECT part, signature FROM sources WHERE location = ?"
            part, signature = self._database.execute(query, key).fetchone() or (None, None)
            # A deleted source has an empty signature, and keeps its rows.
            if signature is None or source.signature not in (signature, ""):
                yield source, part

    def sum_counts(self) -> tuple[int, int]:
        query = "SELECT total(image_count), total(error_count) FROM sources"
        image_count, error_count = self._database.execute(query).fetchone()
        return int(image_count), int(error_count)

    def close(self) -> None:
        self._database.close()


class PartWriter:
    """The actor. It returns a PeakboxError as data, so that the driver prints only its message."""

    def __init__(
        self,
        load_model: Callable[[], bytes],
        device: DeviceChoice,
        options: DetectKeywords,
        output: PartDirectory,
        crash_log: CrashLog,
    ) -> None:
        self._model_directory = tempfile.TemporaryDirectory()
        self._model_path = Path(self._model_directory.name, "model.onnx")
        self._model_path.write_bytes(load_model())
        self._device, self._options, self._output = device, options, output
        self._crash_log = crash_log

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        task: PartTask = pickle.loads(row["task"])
        try:
            return {"outcome": pickle.dumps((task.name, self.write_part(task)))}
        except PeakboxError as error:
            return {"outcome": pickle.dumps(error)}

    def write_part(self, task: PartTask) -> dict[str, SourceState]:
        run_inference = partial(detect_images, self._pipeline)
        pages_by_file: dict[str, list[ResultRecord]] = {}
        for item in run_attempt(
            self._crash_log, task.name, read_images(task.sources), run_inference
        ):
            if not item.record.get("page"):  # a tar file may repeat a name: the last one applies
                pages = pages_by_file[item.record["file"]] = []
            pages.append(item.record)
        return self._output.write_part(*task, list(chain.from_iterable(pages_by_file.values())))

    @cached_property
    def _pipeline(self) -> DetectionPipeline:
        from peakbox.detector import Detector

        tune_process()
        threads = 1 if self._device == "cpu" else None  # Ray reserves one CPU for the actor
        detector = Detector(self._model_path, device=self._device, threads=threads)
        return DetectionPipeline(detector, self._options, track=False, keep_images=False)


def run_ray_job(
    address: str,
    inputs: StreamedInputs,
    output_location: str,
    model_path: Path,
    device: DeviceChoice,
    options: DetectKeywords,
    progress: ProgressReporter,
) -> RayTotals:
    with translate_import_errors("--ray", "cpu", "ray"):
        import ray.data

    model_bytes = model_path.read_bytes()
    output = open_part_directory(output_location, model_bytes, options)
    try:
        ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise SetupError(f"Cannot connect to the Ray cluster at {address}: {error}") from error
    try:
        crash_log = _lock_output(output.location)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)

        resources = ray.cluster_resources()
        has_gpu = device != "cpu" and (device != "auto" or "GPU" in resources)
        if has_gpu and "GPU" not in resources:
            raise SetupError(f"--device {device} needs a GPU, but the Ray cluster has none.")
        actor_count = max(1, int(resources.get("GPU" if has_gpu else "CPU", 0)))
        model_reference = ray.put(model_bytes)

        def write_parts(tasks: Sequence[PartTask]) -> Iterator[Any]:
            rows = [{"task": pickle.dumps(task)} for task in tasks]
            outcomes = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
                PartWriter,
                fn_constructor_args=(
                    lambda: ray.get(model_reference),
                    "cuda" if has_gpu else "cpu",
                    options,
                    output,
                    crash_log,
                ),
                compute=ray.data.ActorPoolStrategy(
                    min_size=1,
                    initial_size=min(actor_count, len(rows)),
                    max_size=len(rows),
                    max_tasks_in_flight_per_actor=2,
                ),
                num_cpus=1,
                num_gpus=int(has_gpu),
            )
            for row in progress(outcomes.iter_rows(), len(rows), "Writing parts"):
                outcome = pickle.loads(row["outcome"])
                if isinstance(outcome, PeakboxError):
                    raise outcome
                yield outcome

        return write_missing_parts(inputs, output, actor_count, write_parts)
    finally:
        ray.shutdown()


def _lock_output(location: str) -> CrashLog:
    """Start an actor whose name is the lock. Ray removes it when the driver exits or is killed."""
    import ray

    actor_class: Any = ray.remote(CrashLog)
    try:
        actor = actor_class.options(
            name=location,
            namespace="peakbox",
            num_cpus=0,
            # On the driver's node, so that the loss of any other node does not end the job.
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        ).remote()
    except ValueError:
        raise BadParameter(f"Another job is writing {location}.") from None
    return RemoteCrashLog(actor)


def open_part_directory(
    location: str, model_bytes: bytes, options: DetectKeywords
) -> PartDirectory:
    if is_object_url(location):
        validate_url(location)
    settings = json.loads(parse_options(options).model_dump_json())
    return PartDirectory(
        location.rstrip("/") if is_object_url(location) else str(Path(location).resolve()),
        settings | {"model_sha256": hashlib.sha256(model_bytes).hexdigest()},
    )


def write_missing_parts(
    inputs: StreamedInputs,
    output: PartDirectory,
    actor_count: int,
    write_parts: Callable[[Sequence[PartTask]], Iterable[tuple[str, dict[str, SourceState]]]],
) -> RayTotals:
    """Pass `write_parts` the sources that `output` lacks, one window at a time."""
    totals = RayTotals()
    with closing(PartIndex()) as index:
        with ThreadPoolExecutor(_FOOTER_THREAD_COUNT) as pool:
            for future in iter_futures(
                lambda part: pool.submit(lambda: (part.name, output.read_footer(part).sources)),
                output.list_parts(),
                _FOOTER_THREAD_COUNT,
            ):
                index.add_states(*future.result())
        # Every node resolves the same names, so local ones are absolute.
        pending = index.claim_sources(inputs.iter_sources(get_name=str))
        for window_size in chain([_FIRST_WINDOW_SIZE], repeat(_MAX_WINDOW_SIZE)):
            if not (window := list(islice(pending, window_size))):
                break
            for name, states in write_parts(_group_sources(window, actor_count)):
                index.add_states(name, states)
                totals.processed_count += sum(state.image_count for state in states.values())
        totals.image_count, totals.error_count = index.sum_counts()
    return totals


def _group_sources(window: Sequence[tuple[Source, str | None]], actor_count: int) -> list[PartTask]:
    """Return a task for each part to update, each new archive, and each batch of new images."""
    updates: defaultdict[str, list[Source]] = defaultdict(list)
    groups: list[Sequence[Source]] = []
    images = []
    for source, part in window:
        if part is not None:
            updates[part].append(source)
        elif is_archive(source.location):
            groups.append([source])
        else:
            images.append(source)
    part_size = math.ceil(len(images) / (_PARTS_PER_ACTOR * actor_count))
    groups += batched(images, min(max(part_size, _MIN_PART_SIZE), _MAX_PART_SIZE))
    return [PartTask(name, True, sources) for name, sources in updates.items()] + [
        PartTask(_build_part_name(sources[0]), False, sources) for sources in groups
    ]


def _build_part_name(first_source: Source) -> str:
    return f"part-{hashlib.sha256(os.fsencode(first_source.location)).hexdigest()[:24]}.parquet"
