"""Detection of an image that crashes a Ray actor, whose task Ray would otherwise retry forever."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from peakbox.jobs.resume.crash_guard import MAX_CRASH_COUNT, create_skipped_task
from peakbox.video.tasks import Task


class CrashLog:
    """The image that each part's task is processing. It must outlive the processes that do so."""

    def __init__(self) -> None:
        self._running_files: dict[str, str | None] = {}
        self._crash_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def start_attempt(self, part: str) -> set[str] | None:
        """Return None at a part's first attempt, and then the files to skip."""
        is_retry = part in self._running_files
        if file := self._running_files.get(part):
            self._crash_counts[part][file] += 1
        self._running_files[part] = None
        if not is_retry:
            return None
        return {
            file for file, count in self._crash_counts[part].items() if count >= MAX_CRASH_COUNT
        }

    def set_running_file(self, part: str, file: str | None) -> None:
        self._running_files[part] = file


class RemoteCrashLog(CrashLog):
    """A client of a `CrashLog` that runs as an actor."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def start_attempt(self, part: str) -> set[str] | None:
        import ray

        skipped_files: set[str] | None = ray.get(self._actor.start_attempt.remote(part))
        return skipped_files

    def set_running_file(self, part: str, file: str | None) -> None:
        import ray

        ray.get(self._actor.set_running_file.remote(part, file))


def run_attempt(
    log: CrashLog,
    part: str,
    images: Iterable[Task],
    run_inference: Callable[[Iterable[Task]], Iterator[Task]],
) -> Iterator[Task]:
    """Yield the completed tasks of `images`. A retry runs them one at a time."""
    if (skipped_files := log.start_attempt(part)) is None:
        yield from run_inference(images)
        return
    for image in images:
        if image.record["file"] in skipped_files:
            yield create_skipped_task(image)
        else:
            log.set_running_file(part, image.record["file"])
            yield from run_inference([image])
            log.set_running_file(part, None)
