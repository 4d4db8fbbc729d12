"""Sliced inference: the whole image and its overlapping tiles, merged."""

from concurrent.futures import ThreadPoolExecutor

from peakbox.boxes import tiles
from peakbox.boxes.postprocess import Candidates, build_truncation_notes
from peakbox.boxes.scales import select_multiscale_detections
from peakbox.card import InputSpec
from peakbox.engine.health import RunMonitor
from peakbox.engine.in_flight import InFlightCounter
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.resize import preprocess_scales
from peakbox.notes import Note
from peakbox.pipeline.task import ImageTask
from peakbox.results import Detection
from peakbox.system.memory import MemoryBudget, Reservation

_BYTES_PER_DETECTION = 1500  # Memory per tile detection, including the merge step.


class TiledDetector:
    def __init__(
        self,
        monitor: RunMonitor,
        spec: InputSpec,
        thread_count: int,
        memory: MemoryBudget,
        in_flight: InFlightCounter,
    ) -> None:
        self._monitor = monitor
        self._spec = spec
        self._memory = memory
        self._in_flight = in_flight
        # An image's thread waits for its tiles, so they cannot share its pool.
        self._pool = ThreadPoolExecutor(thread_count, thread_name_prefix="peakbox-tile")

    def detect_objects(
        self, task: ImageTask, image: DecodedImage, reservation: Reservation
    ) -> tuple[list[Detection], list[Note]]:
        """Return the merged detections and the notes. `reservation` grows with the detections."""
        assert task.options.tile
        config = task.options.postprocess
        windows = tiles.compute_windows(image.size, task.options.tile)
        window_outputs, window_detections = self._detect_windows(task, image, windows, reservation)
        task.finish_stage("infer")
        detections = tiles.merge_tile_detections(
            window_detections, windows, config.max_detections, config.across_classes
        )
        # Truncation in the full-image pass does not matter: the tiles detect those objects.
        outputs_by_tile = window_outputs[1:] or window_outputs
        tile_outputs = [output for outputs in outputs_by_tile for output in outputs]
        limit_notes = build_truncation_notes(tile_outputs, detections, config)
        task.finish_stage("nms")
        return detections, [*image.notes, *limit_notes]

    def close(self) -> None:
        self._pool.shutdown()

    def _detect_windows(
        self,
        task: ImageTask,
        image: DecodedImage,
        windows: list[tiles.Window],
        reservation: Reservation,
    ) -> tuple[list[list[Candidates]], list[list[Detection]]]:
        """Return each window's candidates at each scale, and each window's detections."""

        def detect_window(window: tiles.Window) -> tuple[list[Candidates], list[Detection]]:
            task.raise_if_cancelled()
            x1, y1, x2, y2 = window
            inputs = preprocess_scales(
                DecodedImage.from_pixels(image.pixels[y1:y2, x1:x2]), self._spec
            )
            outputs = task.run_inference(self._monitor, inputs)
            return outputs, select_multiscale_detections(outputs, inputs, task.options.postprocess)

        window_outputs, window_detections = [], []
        used_bytes = image.pixels.nbytes
        # The pool bounds the tiles in the batcher's queue, so other images are not starved.
        futures = [self._pool.submit(detect_window, window) for window in windows]
        try:
            for future in futures:
                self._in_flight.track_future(future)
            for future in futures:
                outputs, detections = future.result()
                window_outputs.append(outputs)
                window_detections.append(detections)
                used_bytes += sum(array.nbytes for output in outputs for array in output)
                used_bytes += _BYTES_PER_DETECTION * len(detections)
                self._memory.grow(reservation, used_bytes)
        finally:
            for future in futures:
                future.cancel()
        return window_outputs, window_detections
