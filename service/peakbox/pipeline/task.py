"""The state of one image in the pipeline."""

import time
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace

from peakbox.boxes import tiles
from peakbox.boxes.postprocess import Candidates, PostprocessConfig
from peakbox.boxes.roi import crop_to_roi
from peakbox.engine.health import RunMonitor
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.inputs import ImageSource
from peakbox.imaging.resize import PreprocessedImage
from peakbox.type_aliases import Size


@dataclass(frozen=True)
class ResolvedOptions:
    """Request options, validated and completed from one model's card."""

    postprocess: PostprocessConfig
    tile: int | None
    roi: tiles.Window | None = None
    page: int | None = None


@dataclass
class ImageTask:
    """One image in the pipeline, with the time spent in each stage."""

    image: ImageSource
    options: ResolvedOptions
    stage_seconds: dict[str, float] = field(default_factory=dict)
    batch_size: int = 0
    is_started: bool = False  # It has acquired a thread and its memory reservation.
    is_cancelled: bool = False
    decoded_image: DecodedImage | None = None  # Set while the image is kept for rendering.
    image_size: Size | None = None  # Before the crop to `roi`.
    page_count: int = 1
    _stage_start: float = field(default_factory=time.perf_counter)

    def finish_stage(self, stage: str) -> None:
        now = time.perf_counter()
        self.stage_seconds[stage] = self.stage_seconds.get(stage, 0) + now - self._stage_start
        self._stage_start = now

    def crop_to_roi(self, image: DecodedImage) -> DecodedImage:
        return crop_to_roi(image, self.options.roi) if self.options.roi else image

    def cancel(self) -> None:
        """Mark the task as cancelled, and release the image, since the task may stay queued."""
        self.image, self.is_cancelled = b"", True

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise CancelledError

    def run_inference(
        self, monitor: RunMonitor, inputs: list[PreprocessedImage]
    ) -> list[Candidates]:
        """Return the candidates of each input, unless the task is cancelled meanwhile."""
        outputs, min_score = [], self.options.postprocess.candidate_min_score
        for preprocessed in inputs:
            self.raise_if_cancelled()
            candidates, batch_size = monitor.run(replace(preprocessed, min_score=min_score))
            self.batch_size = max(self.batch_size, batch_size)
            outputs.append(candidates)
        return outputs
