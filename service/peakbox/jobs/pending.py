"""The images and frames that have no result yet."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from peakbox.jobs.inputs import Inputs, is_video
from peakbox.jobs.pages import catch_decoder_errors, count_pages, iter_page_tasks
from peakbox.records import ResultRecord
from peakbox.video.file import estimate_frame_count
from peakbox.video.tasks import REPLAYED_FRAMES, Task, VideoProgress, iter_video_tasks


class PendingInputs:
    """The unprocessed inputs. Completed files are removed from `inputs`."""

    def __init__(self, inputs: Inputs, every: int, is_continuous: bool = False) -> None:
        self.inputs = inputs
        self._every = every
        self._videos: defaultdict[str, VideoProgress] = defaultdict(VideoProgress)
        self._done_pages: defaultdict[str, set[int]] = defaultdict(set)  # of incomplete files
        self._is_continuous = is_continuous
        # If continuous: the latest completed videos, whose frames restore the tracker.
        self._replayed_videos: deque[tuple[str, VideoProgress]] = deque()

    def mark_done(self, record: ResultRecord, file: str) -> None:
        """Register a previous run's record, whose canonical path is `file`."""
        if file not in self.inputs.files:
            return
        if "page" in record:
            self._done_pages[file].add(record["page"])
            if len(self._done_pages[file]) < record["page_count"]:
                return
            del self._done_pages[file]
        elif "frame" in record:
            self._videos[file].add_record(record)
            if not self._videos[file].is_complete(self._every):
                return
            progress = self._videos.pop(file)
            if self._is_continuous:
                self._add_replayed_video(file, progress)
        del self.inputs.files[file]

    @property
    def done_frame_count(self) -> int:
        """The number of processed frames in incomplete videos."""
        return sum(len(video.done_indices) for video in self._videos.values())

    def estimate_count(self) -> int:
        """Estimate the number of remaining images and frames."""
        videos = [file for file in self.inputs.files if is_video(file)]
        frame_count = sum(estimate_frame_count(file, self._every) for file in videos)
        return len(self.inputs.files) - len(videos) + frame_count - self.done_frame_count

    def iter_tasks(self, on_file_start: Callable[[str], str]) -> Iterator[Task]:
        """Yield tasks. `on_file_start` maps a canonical path to its record name before the read."""
        is_continuation = self._is_continuous and not self._replayed_videos
        for file, progress in self._replayed_videos:
            tasks = iter_video_tasks(file, file, self._every, progress, is_continuation)
            yield from (task for task in tasks if task.is_replay)
            is_continuation = True
        files = self.inputs.files
        for file in sorted(files, key=_get_natural_sort_key) if self._is_continuous else files:
            name = on_file_start(file)
            file_tasks = self._iter_file_tasks(file, name, is_continuation)
            yield from catch_decoder_errors({"file": name}, file_tasks)

    def _iter_file_tasks(self, file: str, name: str, is_continuation: bool) -> Iterator[Task]:
        if is_video(file):
            progress = self._videos.pop(file, VideoProgress())
            yield from iter_video_tasks(file, name, self._every, progress, is_continuation)
        elif (page_count := count_pages(file)) > 1:
            yield from iter_page_tasks(file, name, page_count, self._done_pages.pop(file, set()))
        else:
            yield Task({"file": name}, file)

    def _add_replayed_video(self, file: str, progress: VideoProgress) -> None:
        videos = self._replayed_videos
        videos.append((file, progress))
        while sum(len(video.recent_records) for _, video in list(videos)[1:]) >= REPLAYED_FRAMES:
            videos.popleft()


def _get_natural_sort_key(path: str) -> list[str | int]:
    """Order numbers by value, so that 2.mp4 precedes 10.mp4."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
