import time
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.smear import draw_platelet_grid
from peakbox import Detection, Detector
from peakbox.boxes import tiles
from peakbox.boxes.geometry import box_intersection
from peakbox.boxes.tiles import compute_windows, merge_tile_detections
from peakbox.config import EngineConfig
from peakbox.engine.buffered import BufferedSlot
from peakbox.errors import TooLarge
from peakbox.loaded_model import LoadedModel, SharedResources
from peakbox.pipeline.task import ImageTask
from peakbox.results import Options
from tests.support.blobs import assert_detections, draw_scene, encode_image
from tests.support.server import parse_result, run_server

sides = st.integers(1, 3000)


@given(st.tuples(sides, sides), st.integers(100, 1000))
def test_tiles_cover_image_with_minimum_overlap(size, side):
    full_window, *tiles = compute_windows(size, side)
    assert full_window == (0, 0, *size)
    assert bool(tiles) == (max(size) > side)
    for axis, length in enumerate(size):
        spans = sorted({(tile[axis], tile[axis + 2]) for tile in tiles or [full_window]})
        assert (spans[0][0], spans[-1][1]) == (0, length)
        assert {end - start for start, end in spans} == {min(side, length)}
        assert all(a[1] - b[0] >= side / 5 - 1 for a, b in pairwise(spans))


def detect_visible_parts(objects, window, random):
    """Return an ideal detector's boxes for the parts of `objects` inside `window`."""
    parts = np.clip(objects, window[:2] * 2, window[2:] * 2) - window[:2] * 2
    return [
        Detection(label="a", class_id=0, score=random.uniform(0.3, 1), box=tuple(part))
        for part in parts[(parts[:, 2:] > parts[:, :2]).all(1)]
    ]


@pytest.mark.parametrize("is_full_pass_detecting", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_merge_gives_one_complete_box_per_object(seed, is_full_pass_detecting):
    random = np.random.default_rng(seed)
    cells = np.array([(x, y) for x in (0, 700, 1400) for y in (0, 700)])
    starts = cells + random.integers(0, 200, cells.shape)
    objects = np.hstack([starts, starts + random.integers(20, 480, cells.shape)])
    tile_windows = compute_windows((2100, 1400), 320)
    window_detections = [detect_visible_parts(objects, window, random) for window in tile_windows]
    window_detections[0] *= is_full_pass_detecting

    merged = merge_tile_detections(window_detections, tile_windows, max_detections=100)

    assert sorted(d.box for d in merged) == sorted(map(tuple, objects))
    assert [d.score for d in merged] == sorted((d.score for d in merged), reverse=True)
    assert merge_tile_detections(window_detections, tile_windows, max_detections=2) == merged[:2]


def merge_boxes(tile_windows, *window_boxes):
    window_detections = [
        [
            Detection(label="a", class_id=0, score=score, box=np.subtract(box, window[:2] * 2))
            for *box, score in boxes
        ]
        for window, boxes in zip(tile_windows, window_boxes, strict=True)
    ]
    return [
        detection.box
        for detection in merge_tile_detections(window_detections, tile_windows, max_detections=100)
    ]


@pytest.mark.parametrize("start", [260, 300])
@pytest.mark.parametrize("truncated_score", [0.4, 0.9])
def test_truncated_box_near_seam_is_merged(start, truncated_score):
    tile_windows = compute_windows((576, 320), 320)  # the first tile ends at 320
    truncated, complete = (start, 100, 306, 200, truncated_score), (start, 100, 420, 200, 0.6)
    assert merge_boxes(tile_windows, [], [truncated], [complete]) == [complete[:4]]


def test_small_object_near_seam_is_not_merged_with_neighbor():
    tile_windows = compute_windows((576, 320), 320)
    small, neighbor = (290, 100, 302, 112, 0.9), (300, 100, 340, 112, 0.8)
    assert merge_boxes(tile_windows, [], [small], [small, neighbor]) == [small[:4], neighbor[:4]]


INNER, OUTER = (270, 100, 294, 124), (260, 90, 304, 134)  # both inside the two tiles' overlap


@pytest.mark.parametrize(
    ("full", "left", "right", "expected"),
    [
        ([(*OUTER, 0.9)], [(*INNER, 0.6)], [(*INNER, 0.6)], [INNER]),
        ([(*INNER, 0.9)], [(*OUTER, 0.6)], [], [OUTER]),
        ([], [(*OUTER, 0.5)], [(*INNER, 0.6)], [INNER]),
        # Two objects: a tile detects both, or is unsure, or the boxes' sizes are unrelated.
        ([(*OUTER, 0.9)], [(*OUTER, 0.7), (*INNER, 0.6)], [(*INNER, 0.6)], [OUTER, INNER]),
        ([(*OUTER, 0.9)], [(*INNER, 0.1)], [], [OUTER, INNER]),
        ([(20, 20, 300, 300, 0.9)], [(*INNER, 0.6)], [], [(20, 20, 300, 300), INNER]),
    ],
)
def test_nested_boxes_of_different_windows(full, left, right, expected):
    assert merge_boxes(compute_windows((566, 320), 320), full, left, right) == expected


def test_tiles_count_each_object_of_grid_once():
    with Detector("cells-centernet", device="cpu", rewrite=False) as detector:
        for tile in (320, 640):
            assert len(detector.detect(draw_platelet_grid(12), tile=tile).detections) == 144


def test_merge_comparisons_grow_linearly_with_area(monkeypatch):
    comparison_counts = []

    def count_intersections(a, b):
        areas = box_intersection(a, b)
        comparison_counts[-1] += areas.size
        return areas

    monkeypatch.setattr(tiles, "box_intersection", count_intersections)
    for side in (1600, 4800):
        comparison_counts.append(0)
        starts = np.mgrid[0:side:40, 0:side:40].reshape(2, -1).T
        objects = np.hstack([starts, starts + 30])
        tile_windows = compute_windows((side, side), 320)
        window_detections = [
            [],
            *(
                detect_visible_parts(objects, window, np.random.default_rng(0))
                for window in tile_windows[1:]
            ),
        ]
        assert len(
            merge_tile_detections(window_detections, tile_windows, max_detections=10**6)
        ) == len(objects)
    assert (
        comparison_counts[1] < 2 * 9 * comparison_counts[0]
    )  # nine times the area, where all pairs would be 81


def test_tiling_detects_small_objects(blobs_model):
    boxes = {"red": (100, 100, 900, 700), "green": (2000, 1500, 2004, 1504)}
    file = encode_image(draw_scene((2560, 1920), **boxes))
    with run_server(blobs_model, "--max-batch", 4) as server:
        assert_detections(parse_result(server.detect(file)), px=10, red=boxes["red"])
        assert_detections(parse_result(server.detect(file, tile=256)), px=10, **boxes)


def test_tiles_are_batched_while_device_is_busy(blobs_model, monkeypatch):
    run, sizes = BufferedSlot.run, []

    def run_slowly(slot, items):
        sizes.append(len(items))
        time.sleep(0.05)
        return run(slot, items)

    config = EngineConfig(device="cpu", max_batch=4)
    with closing(LoadedModel(blobs_model, config, SharedResources())) as model:
        monkeypatch.setattr(BufferedSlot, "run", run_slowly)
        task = ImageTask(draw_scene((1280, 960)), model.resolve_options(Options(tile=256)))
        model.submit(task).result()
    assert task.batch_size == max(sizes) > 1


def test_single_tile_equals_untiled_and_tile_limit_is_enforced(blobs_model):
    with Detector(blobs_model, device="cpu", rewrite=False) as detector:
        image = draw_scene(red=(20, 30, 120, 90))
        assert detector.detect(image, tile=640) == detector.detect(image)
        with pytest.raises(TooLarge, match="2,000"):
            detector.detect(draw_scene((3000, 3000)), tile=64)
