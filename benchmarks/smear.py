"""A synthetic blood smear image, in which the shipped BCCD models detect cells."""

import cv2
import numpy as np

from peakbox.imaging.decode import Pixels

# Each cell's label, center and radius, in a 640x480 image.
CELLS = [
    ("WBC", 400, 190, 92),
    ("RBC", 110, 105, 52),
    ("RBC", 222, 215, 54),
    ("RBC", 105, 345, 50),
    ("RBC", 350, 385, 53),
    ("RBC", 545, 365, 51),
    ("Platelets", 238, 72, 17),
    ("Platelets", 225, 400, 18),
]


def draw_smear() -> Pixels:
    rng = np.random.default_rng(0)
    canvas = np.full((480, 640, 3), (203, 203, 195), np.float32)

    def draw_disc(x: float, y: float, radius: float, color: tuple[int, int, int]) -> None:
        cv2.circle(canvas, (round(x), round(y)), round(radius), color, cv2.FILLED)

    for label, x, y, radius in CELLS:
        if label == "RBC":
            draw_disc(x, y, radius, (182, 148, 153))
            draw_disc(x, y, 0.45 * radius, (194, 176, 175))
        elif label == "WBC":
            draw_disc(x, y, radius, (175, 160, 190))
            for dx, dy in ((-0.35, -0.25), (0.1, -0.4), (0.38, 0.05), (0, 0.38)):
                draw_disc(x + dx * radius, y + dy * radius, 0.36 * radius, (105, 75, 170))
        else:
            draw_disc(x, y, radius, (175, 165, 200))
            draw_disc(x, y, 0.6 * radius, (145, 125, 190))
    noise = cv2.resize(rng.normal(0, 4, (80, 107)), (640, 480))[..., None]
    return np.asarray((cv2.GaussianBlur(canvas, (0, 0), 3) + noise).clip(0, 255), np.uint8)


def draw_platelet_grid(side_count: int) -> Pixels:
    """Return a crowd of `side_count` by `side_count` platelets, 60 pixels apart."""
    return np.tile(draw_smear()[42:102, 208:268], (side_count, side_count, 1))
