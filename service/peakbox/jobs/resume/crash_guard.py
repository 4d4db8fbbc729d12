"""Detection of an input that crashes the process, such as in a decoder or by exhausting memory."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from peakbox.errors import BadImage, PeakboxError
from peakbox.files import add_path_to_errors
from peakbox.jobs.inputs import Inputs
from peakbox.jobs.resume.output import JobOutput
from peakbox.records import to_record_fields
from peakbox.video.tasks import Task

MAX_CRASH_COUNT = 2  # a single one may be a kill by the user
# After a crash, files run one at a time for this many results, which covers those in flight.
ISOLATED_RESULT_COUNT = 256
_CRASH_MESSAGE = (
    f"The job crashed or was killed {MAX_CRASH_COUNT} times while processing only this file, so it "
    "was skipped."
)
_FILE_ERROR = BadImage(f"{_CRASH_MESSAGE} To retry it, update its modification time.")
_IMAGE_ERROR = BadImage(f"{_CRASH_MESSAGE} It is retried when its signature changes.")


def create_skipped_task(image: Task) -> Task:
    """Return the error of an object or a member that crashed the process."""
    return Task(image.record | to_record_fields(_IMAGE_ERROR), None)


class CrashGuard:
    """Keeps running.json during inference, so that it remains only after a crash or a kill."""

    def __init__(self, output: JobOutput) -> None:
        self._output, self._path = output, output.get_state_path("running.json")
        self._crash_counts: Counter[str] = Counter()
        self._has_crashed = self._path.exists()
        self._isolated_result_count = 0
        with suppress(FileNotFoundError, ValueError):  # a power loss may leave it empty
            state = json.loads(self._path.read_text())
            self._crash_counts.update(state["crash_counts"])
            # A file that made progress, such as a long video, was only interrupted.
            if state["file"] and state["position"] in (None, output.journal.get_end_position()):
                self._crash_counts[state["file"]] += 1

    def run_tasks(
        self,
        inputs: Inputs,
        run_inference: Callable[[], Iterator[Task]],
        start_file: Callable[[str], str],
    ) -> Iterator[Task]:
        """Yield the completed tasks of `inputs`, whose files `run_inference` reads."""
        files = inputs.files
        for file in list(files) if self._has_crashed else ():
            inputs.files = {file: files.pop(file)}
            if self._crash_counts[file] >= MAX_CRASH_COUNT:
                del self._crash_counts[file]
                yield Task({"file": start_file(file)} | to_record_fields(_FILE_ERROR), None)
                continue
            self._set_isolated_file(file)
            yield from self._count_isolated_results(run_inference())
            if not self._has_crashed:
                break
        inputs.files = files
        self._set_isolated_file(None)
        yield from run_inference()

    def run_images(
        self, images: Iterator[Task], run_inference: Callable[[Iterable[Task]], Iterator[Task]]
    ) -> Iterator[Task]:
        """Yield the completed tasks of `images`, which are objects or members that were read."""
        for image in images if self._has_crashed else ():
            key = f"{image.record['file']} {image.record.get('signature')}"
            if self._crash_counts[key] >= MAX_CRASH_COUNT:
                del self._crash_counts[key]
                yield create_skipped_task(image)
                continue
            self._set_isolated_file(key, is_resumable=False)  # each run repeats all of its pages
            yield from self._count_isolated_results(run_inference([image]))
            if not self._has_crashed:
                break
        self._set_isolated_file(None)
        yield from run_inference(images)

    def _count_isolated_results(self, tasks: Iterable[Task]) -> Iterator[Task]:
        for task in tasks:
            self._isolated_result_count += "error" not in task.record
            yield task
        self._has_crashed = self._isolated_result_count < ISOLATED_RESULT_COUNT

    def _set_isolated_file(self, file: str | None, is_resumable: bool = True) -> None:
        """Attribute any crash from now on to `file`, or to no file."""
        position = self._output.journal.get_end_position() if is_resumable else None
        state = {"file": file, "position": position, "crash_counts": self._crash_counts}
        with add_path_to_errors(self._path):
            self._path.write_text(json.dumps(state))

    @contextmanager
    def guard_inference(self) -> Iterator[None]:
        self._set_isolated_file(None)
        try:
            yield
        except (PeakboxError, OSError, KeyboardInterrupt):  # no input is the cause of these
            self._path.unlink()
            raise
        self._path.unlink()
