"""The decoding stage, within the limits on threads, pixels and memory."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from peakbox.card import InputSpec
from peakbox.imaging.decode import DecodedImage, MinSizeCallback
from peakbox.imaging.inputs import load_image
from peakbox.imaging.resize import PreprocessedImage, compute_min_decode_size, preprocess_scales
from peakbox.notes import Note
from peakbox.pipeline.task import ImageTask
from peakbox.system.memory import MemoryBudget, Reservation


class TaskDecoder:
    def __init__(self, thread_count: int, max_pixels: int, memory: MemoryBudget) -> None:
        self.semaphore = threading.Semaphore(thread_count)  # held during CPU-bound work on pixels
        self._max_pixels = max_pixels
        self._memory = memory

    def preprocess_image(
        self, task: ImageTask, spec: InputSpec
    ) -> tuple[list[PreprocessedImage], tuple[Note, ...]]:
        """Return the network's input at each scale, and the decoder's notes."""
        preprocessed = self.convert_image(
            task,
            partial(compute_min_decode_size, spec=spec),
            lambda image: (preprocess_scales(image, spec), image.notes),
        )
        task.finish_stage("decode")
        return preprocessed

    def convert_image[Output](
        self,
        task: ImageTask,
        get_min_size: MinSizeCallback,
        convert: Callable[[DecodedImage], Output],
    ) -> Output:
        """Decode the image, crop it to `roi`, and return `convert(image)`."""
        with self.semaphore, self._memory.open_reservation(is_short_lived=True) as reservation:
            # `roi` needs the full resolution. No variable keeps the image past its reservation.
            min_size_callback = None if task.options.roi else get_min_size
            return convert(task.crop_to_roi(self._load_image(task, reservation, min_size_callback)))

    @contextmanager
    def open_full_image(self, task: ImageTask) -> Iterator[tuple[DecodedImage, Reservation]]:
        """Yield the whole image at full resolution, with as many bytes again for the output."""
        with self._memory.open_reservation(is_short_lived=False) as reservation:
            with self.semaphore:
                image = self._load_image(task, reservation, None)
            # The decoder's copies are freed.
            self._memory.resize(reservation, min(reservation.size, 2 * image.pixels.nbytes))
            task.finish_stage("decode")
            yield image, reservation

    def _load_image(
        self, task: ImageTask, reservation: Reservation, get_min_size: MinSizeCallback | None
    ) -> DecodedImage:
        def reserve(size: int) -> None:
            self._memory.acquire(reservation, size, is_cancelled=lambda: task.is_cancelled)
            task.is_started = True

        if task.decoded_image:
            return task.decoded_image
        task.finish_stage("queue")
        image = load_image(
            task.image, self._max_pixels, get_min_size, reserve, task.options.page or 0
        )
        task.image_size, task.page_count = image.size, image.page_count
        return image
