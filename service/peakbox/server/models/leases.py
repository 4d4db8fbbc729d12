"""The LRU table that bounds the models loaded by all workers together."""

from collections.abc import Set
from dataclasses import dataclass, field


@dataclass
class Lease:
    """The right to keep one model loaded, shared by the workers that use the model."""

    model_name: str
    last_used: float  # time.monotonic(), which all processes share
    worker_indexes: set[int] = field(default_factory=set)
    is_evicted: bool = False  # its workers unload the model once its requests have finished


@dataclass
class LeaseTable:
    """Leases by ID, oldest first. Only the first `limit` are active, and may have a loaded model.

    At most `limit` leases are not evicted, so every lease becomes active in FIFO order.
    """

    leases: dict[int, Lease] = field(default_factory=dict)
    next_id: int = 0

    def acquire(self, model_name: str, worker_index: int, limit: int, now: float) -> int:
        """Join the model's lease, or add one and evict the least recently used. Return its ID."""
        current = {id_: lease for id_, lease in self.leases.items() if not lease.is_evicted}
        for lease_id, lease in current.items():
            if lease.model_name == model_name:
                lease.worker_indexes.add(worker_index)
                lease.last_used = now
                return lease_id
        if len(current) >= limit:
            min(current.values(), key=lambda lease: lease.last_used).is_evicted = True
        self.next_id += 1
        self.leases[self.next_id] = Lease(model_name, now, {worker_index})
        return self.next_id

    def release_except(self, worker_index: int, held_ids: Set[int]) -> None:
        for lease_id in self.leases.keys() - held_ids:
            self.leases[lease_id].worker_indexes.discard(worker_index)
            if not self.leases[lease_id].worker_indexes:
                del self.leases[lease_id]

    def list_active_ids(self, limit: int) -> list[int]:
        return list(self.leases)[:limit]
