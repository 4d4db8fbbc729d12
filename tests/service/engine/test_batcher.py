import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peakbox.engine.batcher import Batcher
from peakbox.engine.cuda.read_write_lock import ReadWriteLock
from tests.support.server import wait_until


class NegatingSlot:
    """An execution slot that records its batches, and blocks until `unblocked` is set."""

    def __init__(self, max_batch):
        self.max_batch = max_batch
        self.batches = []
        self.unblocked = threading.Event()
        self._busy = threading.Lock()

    def run(self, items):
        assert self._busy.acquire(blocking=False), "two batches at once"
        try:
            self.batches.append(list(items))
            self.unblocked.wait()
            time.sleep(0.0005)
            return [-item for item in items]
        finally:
            self._busy.release()


def queue_behind_first(batcher, pool, slot, items):
    futures = [pool.submit(batcher.run, items[0])]
    wait_until(lambda: slot.batches)
    for count, item in enumerate(items[1:], 1):
        futures.append(pool.submit(batcher.run, item))
        wait_until(lambda count=count: len(batcher._waiting) == count)
    slot.unblocked.set()
    return futures


def test_idle_slot_starts_immediately_and_batches_queued_items():
    slot = NegatingSlot(4)
    with ThreadPoolExecutor(7) as pool:
        futures = queue_behind_first(Batcher([slot]), pool, slot, range(7))
    assert slot.batches == [[0], [1, 2, 3, 4], [5, 6]]
    assert [future.result() for future in futures[4:]] == [(-4, 4), (-5, 2), (-6, 2)]


def test_failure_affects_only_its_own_batch():
    slot = NegatingSlot(2)
    with ThreadPoolExecutor(4) as pool:
        futures = queue_behind_first(Batcher([slot]), pool, slot, [1, 2, "no number", 3])
    assert [futures[0].result(), futures[3].result()] == [(-1, 1), (-3, 1)]
    for future in futures[1:3]:
        with pytest.raises(TypeError):
            future.result()


def test_submit_batches_items_without_thread_per_item():
    slot = NegatingSlot(4)
    batcher = Batcher([slot])
    with ThreadPoolExecutor(1) as threads:
        outcomes = []
        for item in range(6):
            batcher.submit(item, outcomes.append, threads)
        slot.unblocked.set()
        wait_until(lambda: len(outcomes) == 6)
    assert outcomes == [(0, 1), (-1, 4), (-2, 4), (-3, 4), (-4, 4), (-5, 1)]
    assert slot.batches == [[0], [1, 2, 3, 4], [5]]


def test_failed_slot_gets_next_item():
    """Ensure that the health probe after a failure runs on the GPU that failed."""
    first, second = NegatingSlot(1), NegatingSlot(1)
    first.unblocked.set()
    second.unblocked.set()
    batcher = Batcher([first, second])
    with pytest.raises(TypeError):
        batcher.run("no number")
    batcher.run(1)
    batcher.run(2)
    assert (first.batches, second.batches) == ([["no number"], [1]], [[2]])


@settings(max_examples=20)
@given(st.lists(st.integers(1, 8), min_size=1, max_size=3), st.integers(1, 24))
def test_results_are_not_lost_or_swapped(sizes, threads):
    slots = [NegatingSlot(size) for size in sizes]
    for slot in slots:
        slot.unblocked.set()
    with ThreadPoolExecutor(threads) as pool:
        results = [result for result, _ in pool.map(Batcher(slots).run, range(100))]
    assert results == [-item for item in range(100)]
    assert all(len(batch) <= slot.max_batch for slot in slots for batch in slot.batches)


def test_write_lock_waits_for_readers():
    lock, events = ReadWriteLock(), []

    def write():
        with lock.acquire_write():
            events.append("write")

    with ThreadPoolExecutor(1) as pool, lock.acquire_read(), lock.acquire_read():
        pool.submit(write)
        time.sleep(0.1)
        events.append("read")
    assert events == ["read", "write"]


def test_flush_is_called_once_after_each_batch():
    slot, events = NegatingSlot(4), []
    batcher, flush = Batcher([slot]), lambda: events.append("flush")
    with ThreadPoolExecutor(1) as threads:
        for item in range(4):
            batcher.submit(item, events.append, threads, flush)
        slot.unblocked.set()
        wait_until(lambda: len(events) == 6)
    assert events == [(0, 1), "flush", (-1, 3), (-2, 3), (-3, 3), "flush"]


def test_wait_if_backlogged_blocks_only_behind_full_batch():
    slot = NegatingSlot(2)
    batcher = Batcher([slot])
    with ThreadPoolExecutor(2) as threads:
        for item in range(3):
            batcher.wait_if_backlogged()
            batcher.submit(item, id, threads)
        waiting = threads.submit(batcher.wait_if_backlogged)
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        slot.unblocked.set()
        waiting.result()
