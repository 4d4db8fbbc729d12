"""Measured AP drops of published checkpoints, so that export needs no images for them.

`python -m benchmarks.precision` measures these, and docs/precision.md has the method.
"""

from dataclasses import dataclass

from peakbox.card import MAX_FP16_AP_DROP, Card


@dataclass(frozen=True)
class ApDrops:
    """AP drops in points, for the checkpoint at input `size` with the `resize` mode.

    A negative drop is measurement noise.
    """

    size: tuple[int, int]
    resize: str
    bf16_cost: float
    shape_cost: float | None = None
    fp16_cost: float | None = None


# By the checkpoint's SHA-256.
MEASURED_AP_DROPS: dict[str, ApDrops] = {
    # detr-resnet-50
    "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81": ApDrops(
        (640, 480), "stretch", bf16_cost=-0.1, fp16_cost=0.01
    ),
    # yolo-fastest-1.1-xl
    "fac5fb41786c1f38f04972a658443b189f48720d7d117f9a044100e98a35b0c5": ApDrops(
        (320, 320), "stretch", bf16_cost=-0.03, fp16_cost=-0.04
    ),
    # yolo-fastest-1.1
    "1c445c42bbd6df63edea2cc69f99667b5650d663ca11e34b116240740cd42890": ApDrops(
        (320, 320), "stretch", bf16_cost=-0.03, fp16_cost=0.1
    ),
    # yolo-fastest-voc
    "f507b1e9f016e368299f72fe757572e6b4d14fc200d28d380c955c3d3137a6ff": ApDrops(
        (320, 320), "stretch", bf16_cost=-0.05, fp16_cost=0.02
    ),
    # MobileNetV2-YOLOv3-Nano-coco
    "60a6c2a86735fd39ff54d61f9a16f3ac3fe24a8b2e0d7740585bf2b54a5db81a": ApDrops(
        (320, 320), "stretch", bf16_cost=-0.01, fp16_cost=-0.03
    ),
    # ultraface-rfb
    "c722b4427cc71642768baef6e15c659931b56f07425e5d2b0ec033ad41b145b3": ApDrops(
        (320, 240), "stretch", bf16_cost=0.01, fp16_cost=0
    ),
    # ultraface-slim
    "cd24abce45da5dbc7cfd8167cd3d5f955382dfc9d9ae9459f0026abd3c2e38a4": ApDrops(
        (320, 240), "stretch", bf16_cost=0.02, fp16_cost=0
    ),
    # nanodet_m
    "33b130575c416e147a06508d470a52fda1882dae65d10944e8318f814b3abeb4": ApDrops(
        (320, 320), "fit", bf16_cost=-0.1, shape_cost=0.14, fp16_cost=0.18
    ),
    # yolox_nano
    "695e750a5d5754bb5a8d5325643b59282191a7e7a564e435a415fd3c578eab14": ApDrops(
        (416, 416), "fit", bf16_cost=-0.02, shape_cost=0.02, fp16_cost=0.17
    ),
}


def get_fp16_cost(card: Card) -> float | None:
    """Return the card's float16 AP drop, or the table's for a card that predates the field."""
    if card.precision != "fp32":
        return None
    measured = MEASURED_AP_DROPS.get(card.checkpoint_sha256)
    if card.fp16_cost is not None or measured is None:
        return card.fp16_cost
    # Export copied bf16_cost from the table only if the checkpoint had its published settings.
    has_own_measurements = card.check is not None and card.check.photos > 0
    if card.bf16_cost == measured.bf16_cost and not has_own_measurements:
        return measured.fp16_cost
    return None


def is_fp16_allowed(card: Card) -> bool:
    """Return whether the CUDA engine may convert the network to float16 by default."""
    cost = get_fp16_cost(card)
    return cost is not None and cost <= MAX_FP16_AP_DROP
