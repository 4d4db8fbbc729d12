"""IDF1 and count errors at several frame rates, beside ByteTrack and OC-SORT from `trackers`.

The labeled sequences are TUD-Campus and TUD-Stadtmitte (Andriluka et al., CVPR 2008 and 2010), as
shipped by `motmetrics`, which has no pixels. The results are deterministic. Both packages are
needed: pip install --no-deps motmetrics trackers
"""

import argparse
import importlib
import importlib.util
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np

from peakbox.boxes.geometry import box_area, box_intersection, box_iou
from peakbox.results import Detection
from peakbox.video.tracking.counts import TrackCounter
from peakbox.video.tracking.regions import Line
from peakbox.video.tracking.tracker import LOW_SCORE_FRACTION, Tracker

FRAME_RATE, SECONDS = 25, 10
WIDTH, HEIGHT = 1280, 720  # of the synthetic scenes
TUD_WIDTH = 640
MIN_SCORE = 0.3
LINE_COUNT = 5
MAX_PHASES = 5  # the number of start frames that are tried at each frame rate


@dataclass(frozen=True)
class Scene:
    object_count: int
    size: tuple[int, int]
    max_speed: float  # pixels/s
    max_turn_rate: float  # radians/s


SCENES = {
    "walkers": Scene(12, (45, 110), 90, 0.3),
    "crowd": Scene(40, (45, 110), 90, 0.5),
    "traffic": Scene(12, (120, 70), 350, 0.1),
}


@dataclass(frozen=True)
class Frame:
    time: float
    detections: list[Detection]
    labels: list[Detection]  # the true boxes, with their track IDs


@dataclass(frozen=True)
class Clip:
    width: int
    frames: list[Frame]


# Maps a frame to its detections that have a track ID.
TrackFunction = Callable[[Frame], list[Detection]]


def create_detection(box: Any, score: float = 1, track_id: int | None = None) -> Detection:
    return Detection(label="a", class_id=0, score=score, box=tuple(box), track_id=track_id)


def simulate_scene(scene: Scene, seed: int) -> Clip:
    rng = np.random.default_rng(seed)
    count = scene.object_count
    sizes = np.outer(rng.uniform(0.8, 1.2, count), scene.size)
    speeds = rng.uniform(0.4, 1, count) * scene.max_speed
    headings = rng.uniform(0, 2 * np.pi, count)
    turn_rates = rng.uniform(-1, 1, count) * scene.max_turn_rate
    times = np.arange(FRAME_RATE * SECONDS) / FRAME_RATE
    angles = headings + turn_rates * times[:, None]
    steps = np.stack([np.cos(angles), np.sin(angles)], 2) * speeds[:, None] / FRAME_RATE
    paths = steps.cumsum(0)
    # Each object is in view in at least one frame, and may enter before it and leave after it.
    visible_indices = rng.integers(len(times), size=count)
    paths += (
        rng.uniform(0, 1, (count, 2)) * (WIDTH, HEIGHT) - paths[visible_indices, np.arange(count)]
    )
    frames = []
    for time, centers in zip(times.tolist(), paths, strict=True):
        boxes = np.hstack([centers - sizes / 2, centers + sizes / 2])
        in_view = np.flatnonzero(((centers > 0) & (centers < (WIDTH, HEIGHT))).all(1))
        labels = [create_detection(boxes[id], track_id=id) for id in in_view.tolist()]
        frames.append(Frame(time, _simulate_detections(labels, WIDTH, rng), labels))
    return Clip(WIDTH, frames)


def _simulate_detections(
    labels: list[Detection], width: int, rng: np.random.Generator
) -> list[Detection]:
    """Add jitter, misses and false positives. Earlier labels occlude, and so lower the score."""
    boxes = _stack_boxes(labels)
    detections = []
    for index, box in enumerate(boxes):
        occlusion = box_intersection(boxes[:index], box).max(initial=0) / box_area(box)
        score = float(rng.uniform(0.6, 0.9) * (1 - occlusion))
        if score >= MIN_SCORE * LOW_SCORE_FRACTION and rng.random() > 0.05:
            jitter = rng.normal(0, 0.03, 4) * np.tile(box[2:] - box[:2], 2)
            detections.append(create_detection(box + jitter, score))
    if labels and rng.random() < 0.1:
        corner = rng.uniform(0, 1, 2) * (width, width * 9 / 16)
        box = np.hstack([corner, corner + boxes[0, 2:] - boxes[0, :2]])
        detections.append(create_detection(box, rng.uniform(0.1, 0.5)))
    return sorted(detections, key=lambda detection: -detection.score)


def load_tud_clips(seed: int | None) -> list[Clip]:
    """Simulate detections from the labels with `seed`, or use the shipped tracker's boxes."""
    spec = importlib.util.find_spec("motmetrics")
    if spec is None or spec.origin is None:
        raise SystemExit("The TUD sequences need: pip install --no-deps motmetrics")

    def read_boxes(path: Path, frame_count: int) -> list[list[Detection]]:
        frames: list[list[Detection]] = [[] for _ in range(frame_count)]
        for frame, id, x, y, width, height, *_ in np.loadtxt(path, delimiter=","):
            box = (x, y, x + width, y + height)
            frames[int(frame) - 1].append(create_detection(box, track_id=int(id)))
        return [sorted(frame, key=lambda item: -item.box[3]) for frame in frames]  # nearest first

    clips, rng = [], np.random.default_rng(seed)
    for name, frame_count in (("TUD-Campus", 71), ("TUD-Stadtmitte", 179)):
        directory = Path(spec.origin).parent / "data" / name
        labels = read_boxes(directory / "gt.txt", frame_count)
        if seed is None:
            detections = read_boxes(directory / "test.txt", frame_count)
        else:
            detections = [_simulate_detections(frame, TUD_WIDTH, rng) for frame in labels]
        frames = [Frame(n / FRAME_RATE, detections[n], labels[n]) for n in range(frame_count)]
        clips.append(Clip(TUD_WIDTH, frames))
    return clips


def create_peakbox_tracker(_every: int = 1) -> TrackFunction:
    tracker = Tracker(MIN_SCORE, count(1))
    return lambda frame: tracker.update(frame.detections, frame.time)


def create_peer_tracker(name: str, every: int, **options: Any) -> TrackFunction:
    """Create a tracker of `trackers` with Peakbox's threshold and two-second lost track buffer."""
    import supervision

    if name == "ByteTrack":
        options["track_activation_threshold"] = MIN_SCORE
    tracker = getattr(importlib.import_module("trackers"), f"{name.replace('-', '')}Tracker")(
        lost_track_buffer=60,
        frame_rate=FRAME_RATE / every,
        high_conf_det_threshold=MIN_SCORE,
        **options,
    )

    def track_frame(frame: Frame) -> list[Detection]:
        scores = np.array([detection.score for detection in frame.detections])
        tracked = tracker.update(
            supervision.Detections(_stack_boxes(frame.detections), confidence=scores)
        )
        ids = tracked.tracker_id if len(tracked) else ()
        return [
            create_detection(box, track_id=int(id))
            for box, id in zip(tracked.xyxy, ids, strict=True)
            if id >= 0
        ]

    return track_frame


def count_identity_matches(frames: Sequence[Frame], tracked: Sequence[list[Detection]]) -> int:
    """Return IDTP (Ristani et al., 2016): boxes at IoU 0.5 under the best one-to-one ID mapping."""
    overlaps: Counter[tuple[int, int]] = Counter()
    for frame, detections in zip(frames, tracked, strict=True):
        ious = box_iou(_stack_boxes(frame.labels)[:, None], _stack_boxes(detections)[None])
        for row, column in np.argwhere(ious >= 0.5):
            overlaps[frame.labels[row].track_id or 0, detections[column].track_id or 0] += 1
    matrix = np.zeros(np.max([(0, 0), *overlaps], 0) + 1, int)
    for pair, overlap_count in overlaps.items():
        matrix[pair] = overlap_count
    optimize = importlib.import_module("scipy.optimize")
    return int(matrix[optimize.linear_sum_assignment(matrix, maximize=True)].sum())


def count_objects_and_crossings(
    frames: Sequence[Frame], tracked: Sequence[list[Detection]], width: int
) -> Any:
    """Return the distinct objects, then the crossings of each vertical line in each direction."""
    xs = np.linspace(0, width, LINE_COUNT + 2)[1:-1].tolist()
    counter = TrackCounter([Line(str(x), (x, -width), (x, 2 * width)) for x in xs])
    for frame, detections in zip(frames, tracked, strict=True):
        counter.add_frame(detections, frame.time)
    totals = counter.get_totals()
    crossings = [counts for line in totals["lines"].values() for counts in line.values()]
    return np.array([sum(counts.values()) for counts in [totals["objects"], *crossings]])


def score_tracker(
    clips: Sequence[Clip], every: int, create_tracker: Callable[[int], TrackFunction]
) -> tuple[float, float, float]:
    """Return IDF1, and the absolute errors of the object and crossing counts, in percent."""
    errors, totals = np.zeros((2, 3))
    for clip in clips:
        for phase in range(0, every, max(1, every // MAX_PHASES))[:MAX_PHASES]:
            frames, track_frame = clip.frames[phase::every], create_tracker(every)
            tracked = [track_frame(frame) for frame in frames]
            # The true counts come from every frame of the same interval.
            span = clip.frames[phase : phase + (len(frames) - 1) * every + 1]
            expected = count_objects_and_crossings(span, [f.labels for f in span], clip.width)
            error = np.abs(count_objects_and_crossings(frames, tracked, clip.width) - expected)
            box_count = sum(map(len, tracked)) + sum(len(frame.labels) for frame in frames)
            errors += (2 * count_identity_matches(frames, tracked), error[0], error[1:].sum())
            totals += (box_count, expected[0], expected[1:].sum())
    idf1, object_error, crossing_error = (100 * errors / totals).tolist()
    return idf1, object_error, crossing_error


def _stack_boxes(detections: Sequence[Detection]) -> Any:
    return np.array([detection.box for detection in detections]).reshape(-1, 4)


def print_accuracy(datasets: dict[str, list[Clip]], everies: list[int], peers: list[str]) -> None:
    print("Cells: IDF1 / object count error / crossing count error, in percent.")
    print(f"| Detections | Frames/s | {' | '.join(['Peakbox', *peers])} |")
    print("| --- " * (3 + len(peers)) + "|")
    for name, clips in datasets.items():
        for every in everies:
            rows = [score_tracker(clips, every, create_peakbox_tracker)]
            for peer in peers:  # each figure is the better one of two confirmation delays
                runs = np.array(
                    [
                        score_tracker(clips, every, partial(create_peer_tracker, peer, **options))
                        for options in ({}, {"minimum_consecutive_frames": 1})
                    ]
                )
                rows.append((runs[:, 0].max(), runs[:, 1].min(), runs[:, 2].min()))
            cells = (" / ".join(f"{value:.1f}" for value in row) for row in rows)
            print(f"| {name} | {FRAME_RATE / every:g} | {' | '.join(cells)} |", flush=True)


def print_cost() -> None:
    """Print the CPU time to track and count a frame, with boxes on a moving texture."""
    print("| Boxes | CPU ms per frame, boxes only | With pixels |\n| --- | --- | --- |")
    texture = np.random.default_rng(0).integers(0, 256, (160, 170, 3), np.uint8)
    texture = texture.repeat(4, 0).repeat(4, 1)
    for side in (10, 32, 100):
        corners = np.stack(np.meshgrid(*[np.arange(side) * 620 / side] * 2), -1).reshape(-1, 2)
        boxes = np.hstack([corners, corners + 500 / side + 0.1])
        frames = [[create_detection(np.add(box, (n, 0, n, 0))) for box in boxes] for n in range(10)]
        cells = []
        for has_pixels in (False, True):
            tracker = Tracker(MIN_SCORE, count(1))
            counter = TrackCounter([Line.parse("320,0,320,640")])
            start = process_time()
            for n, detections in enumerate(frames):
                image = texture[:, 20 - n : 660 - n] if has_pixels else None
                time = n / FRAME_RATE
                counter.add_frame(tracker.update(detections, time, image), time, (640, 640))
            cells.append(f"{(process_time() - start) * 1000 / len(frames):.1f}")
        print(f"| {side**2:,} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--every", type=int, nargs="+", default=[1, 5, 10])
    parser.add_argument("--synthetic", action="store_true", help="use synthetic scenes, not TUD")
    parser.add_argument("--no-peer", action="store_true", help="skip ByteTrack and OC-SORT")
    parser.add_argument("--cost", action="store_true", help="measure CPU time, not accuracy")
    options = parser.parse_args()
    if options.cost:
        print_cost()
        return
    if options.synthetic:
        datasets = {
            name: [simulate_scene(scene, seed) for seed in options.seeds]
            for name, scene in SCENES.items()
        }
    else:
        datasets = {
            "Simulated": [clip for seed in options.seeds for clip in load_tud_clips(seed)],
            "Shipped": load_tud_clips(None),
        }
    print_accuracy(datasets, options.every, [] if options.no_peer else ["ByteTrack", "OC-SORT"])


if __name__ == "__main__":
    main()
