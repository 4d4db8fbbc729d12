"""Ordered processing of a long stream, with a bounded number of items in flight."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import cast

from PIL import Image

from peakbox.errors import BadImage, BadParameter, NotInImage, PeakboxError, TooLarge
from peakbox.imaging.pillow_only import is_array


def iter_futures[Item, Output](
    submit: Callable[[Item], Future[Output]], items: Iterable[Item], window: int
) -> Iterator[Future[Output]]:
    """Yield each item's future in order, submitting up to `window` items ahead."""
    pending: deque[Future[Output]] = deque()
    try:
        for item in items:
            pending.append(submit(item))
            if len(pending) >= window:
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        for future in pending:
            future.cancel()


def iter_results[Item, Output](
    submit: Callable[[Item], Future[Output]], images: Iterable[Item], window: int
) -> Iterator[Output | PeakboxError]:
    """Yield each image's result in order. A bad image yields its error; others are raised."""
    for future in iter_futures(submit, iter_image_copies(images), window):
        try:
            yield future.result()
        except (BadImage, NotInImage, TooLarge) as error:
            yield error


def iter_image_copies[Item](images: Iterable[Item]) -> Iterator[Item]:
    """Yield the images, copying mutable ones: video and GIF readers reuse one buffer."""
    is_single_array = is_array(images) and images.dtype == "uint8" and images.ndim < 4
    if is_single_array or isinstance(images, str | bytes | os.PathLike | Image.Image):
        raise BadParameter("Expected a list of images, got a single image. Use `detect` for that.")
    for image in images:
        if isinstance(image, bytearray | Image.Image) or is_array(image):
            # If the Pillow image is corrupt or closed, decoding reports the error in order.
            with suppress(OSError, ValueError, AssertionError):
                image = cast(Item, image.copy())
        yield image
