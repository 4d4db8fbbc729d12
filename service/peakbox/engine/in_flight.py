"""The number of images in flight, over all the models that share the same cores."""

from concurrent.futures import Future
from typing import Any


class InFlightCounter:
    """Counts images in flight. Set operations are atomic, so it needs no lock."""

    def __init__(self) -> None:
        self._keys: set[object] = set()

    def add(self, key: object) -> None:
        self._keys.add(key)

    def remove(self, key: object) -> None:
        self._keys.discard(key)

    def track_future(self, future: Future[Any]) -> None:
        """Count `future` until it is done."""
        self.add(future)
        future.add_done_callback(self.remove)

    def count_images(self) -> int:
        return len(self._keys)
