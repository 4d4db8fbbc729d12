"""Every execution slot and batch size of every input shape, with all slots running concurrently."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from benchmarks.gpu_check.compare import verify_close, verify_exact
from benchmarks.gpu_check.setup import (
    PRECISIONS,
    Checks,
    ReferenceImage,
    Setup,
    group_by_input_shape,
)
from peakbox.boxes.postprocess import Candidates
from peakbox.engine import start_engine
from peakbox.engine.buffered import list_batch_sizes
from peakbox.engine.in_flight import InFlightCounter
from peakbox.engine.session import Engine
from peakbox.store.model_file import read_model_file
from peakbox.system.cores import count_usable_cores

_ROUNDS = {"cuda": 6, "cpu": 2}


def list_checks(model: str, setup: Setup) -> Checks:
    for precision in PRECISIONS:
        yield precision, partial(check_engine, model, precision, setup)


def check_engine(model: str, precision: str, setup: Setup) -> str:
    file = read_model_file(setup.get_model_path(model, precision))
    config = setup.create_engine_config(precision)
    groups = group_by_input_shape(setup.load_test_images(model), file.card)
    outputs = []
    for variant, test_images in zip(file.list_variants(), groups, strict=True):
        with closing(
            start_engine(variant, config, count_usable_cores(), InFlightCounter())
        ) as engine:
            outputs += run_slots_concurrently(engine, test_images, _ROUNDS[setup.device])
    if precision == "fp32":
        max_difference = max(
            verify_exact(candidates, test_image) for candidates, test_image in outputs
        )
        return f"{len(outputs)} outputs on {engine.device}, within {max_difference:.2g} px"
    min_agreement = min(
        verify_close(candidates, test_image.candidates) for candidates, test_image in outputs
    )
    return (
        f"{len(outputs)} outputs on {engine.device}, at least {min_agreement:.0%} of the best boxes"
    )


def run_slots_concurrently(
    engine: Engine, test_images: list[ReferenceImage], rounds: int
) -> list[tuple[Candidates, ReferenceImage]]:
    """Start a batch on every slot simultaneously, each with different test images."""
    max_batch = engine.execution_slots[0].max_batch
    bucket_sizes = list_batch_sizes(max_batch)
    sizes = [*bucket_sizes, *(size - 1 for size in bucket_sizes if size > 1)] * rounds
    barrier = threading.Barrier(len(engine.execution_slots))

    def run_slot(index: int) -> list[tuple[Candidates, ReferenceImage]]:
        outputs: list[tuple[Candidates, ReferenceImage]] = []
        order, rng = list(test_images), random.Random(0)  # the same shuffle in every slot
        try:
            for size in sizes:
                rng.shuffle(order)
                batch = [order[(index + row) % len(order)] for row in range(size)]
                barrier.wait()
                candidates = engine.execution_slots[index].run(
                    [test_image.preprocessed for test_image in batch]
                )
                outputs += zip(candidates, batch, strict=True)
        except threading.BrokenBarrierError:
            pass  # another slot failed, and raises the cause
        except Exception:
            barrier.abort()
            raise
        return outputs

    with ThreadPoolExecutor(len(engine.execution_slots)) as executor:
        slot_outputs = executor.map(run_slot, range(len(engine.execution_slots)))
        return [output for outputs in slot_outputs for output in outputs]
