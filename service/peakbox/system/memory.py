"""The process's memory limit, and a memory budget for image decoding."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from peakbox.errors import Overloaded, TooLarge
from peakbox.system import cgroups

_POLL_SECONDS = 0.05  # the interval at which a waiting thread checks for cancellation


def get_usable_memory(root: Path = Path("/")) -> int:
    """Return the minimum of physical memory and every ancestor cgroup's limit, in bytes."""
    limits = cgroups.read_limits(root, "memory", "memory.max", ["memory.limit_in_bytes"])
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical_bytes, *(limit for (limit,) in limits)])


class MemoryBudget:
    """A byte budget from which threads reserve memory, in FIFO order.

    A short-lived reservation may overtake the head of the queue, but only while in-order
    reservations block the head. So a large image neither blocks small ones nor starves.
    """

    def __init__(self, limit_bytes: float) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.waiting: list[Reservation] = []
        self._out_of_order_bytes = 0
        self._changed = threading.Condition()

    def acquire(
        self, reservation: "Reservation", size: int, is_cancelled: Callable[[], bool]
    ) -> None:
        """Wait until `size` more bytes are available, and add them to `reservation`."""
        reservation.requested_size = reservation.size + size
        if reservation.requested_size > self.limit_bytes:
            raise TooLarge(
                f"Decoding this image takes about {reservation.requested_size / 1e6:,.0f} MB, "
                f"over the limit of {self.limit_bytes / 1e6:,.0f} MB. "
                "Downscale it, or raise --max-memory-mb."
            )
        with self._changed:
            self.resize(reservation, 0)  # holding bytes while waiting could deadlock
            self.waiting.append(reservation)
            try:
                while not self._can_acquire(reservation):
                    if is_cancelled():
                        raise CancelledError
                    self._changed.wait(_POLL_SECONDS)
                reservation.is_out_of_order = reservation is not self.waiting[0]
                self.resize(reservation, reservation.requested_size)
            finally:
                self.waiting.remove(reservation)
                self._changed.notify_all()

    def grow(self, reservation: "Reservation", size: int) -> None:
        """Grow `reservation` to `size` for boxes that are already allocated, without waiting."""
        if size <= reservation.size:
            return
        if size > self.limit_bytes:
            raise TooLarge(
                "The boxes in this image's tiles exceed the memory limit of "
                f"{self.limit_bytes / 1e6:,.0f} MB. "
                "Raise min_score, request larger tiles, or raise --max-memory-mb."
            )
        self.resize(reservation, size)
        if self.used_bytes > self.limit_bytes:
            raise Overloaded("Images in flight exceed --max-memory-mb. Retry the request.")

    def resize(self, reservation: "Reservation", size: int) -> None:
        """Set the size of `reservation` without waiting. Use this to release bytes."""
        with self._changed:
            self.used_bytes += size - reservation.size
            if reservation.is_out_of_order:
                self._out_of_order_bytes += size - reservation.size
            reservation.size = size
            self._changed.notify_all()

    def _can_acquire(self, reservation: "Reservation") -> bool:
        if self.used_bytes + reservation.requested_size > self.limit_bytes:
            return False
        first = self.waiting[0]
        is_first_blocked = (
            self.used_bytes - self._out_of_order_bytes + first.requested_size > self.limit_bytes
        )
        return reservation is first or (reservation.is_short_lived and is_first_blocked)

    @contextmanager
    def open_reservation(self, is_short_lived: bool) -> Iterator["Reservation"]:
        """Yield an empty reservation, and release its bytes at the end of the block."""
        reservation = Reservation(is_short_lived)
        try:
            yield reservation
        finally:
            self.resize(reservation, 0)


@dataclass(eq=False)
class Reservation:
    is_short_lived: bool
    size: int = 0
    requested_size: int = 0
    is_out_of_order: bool = False
