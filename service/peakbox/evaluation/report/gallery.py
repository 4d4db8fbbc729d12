"""The report's images: those with the most errors, and the likely label errors."""

import base64
import io
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import zip_longest

from PIL import Image

from peakbox.config import EngineConfig
from peakbox.evaluation.box_matching import ImageMatches
from peakbox.evaluation.error_analysis import ErrorRecord, ErrorType, ImageErrors
from peakbox.imaging.inputs import load_image
from peakbox.system.cores import count_usable_cores

# These limits bound the page size for any dataset.
MAX_IMAGES = 200
MAX_SUSPECTS = 100
MAX_DRAWN_ERRORS = 100  # per image, class and error type
_TOP_OVERALL, _TOP_PER_TYPE, _TOP_PER_CLASS_AND_TYPE = 24, 12, 6
_MAX_IMAGE_SIDE, _MAX_CROP_SIDE = 720, 240
_CROP_MARGIN = 0.6  # on each side, as a fraction of the box's longer side

Window = tuple[float, float, float, float]  # x1, y1, x2, y2 in the image's pixels


@dataclass(frozen=True)
class GalleryImage:
    image: ImageErrors
    errors: list[ErrorRecord]
    data_url: str

    @property
    def drawn_errors(self) -> list[ErrorRecord]:
        """The first MAX_DRAWN_ERRORS errors of each class and type."""
        seen: Counter[tuple[int, ErrorType]] = Counter()
        drawn = []
        for error in self.errors:
            seen[error.class_id, error.error_type] += 1
            if seen[error.class_id, error.error_type] <= MAX_DRAWN_ERRORS:
                drawn.append(error)
        return drawn

    @property
    def error_counts(self) -> list[tuple[int, int, int]]:
        """Rows of (class ID, error type, count)."""
        counts = Counter((error.class_id, int(error.error_type)) for error in self.errors)
        return [(class_id, error_type, count) for (class_id, error_type), count in counts.items()]


@dataclass(frozen=True)
class SuspectedLabelError:
    """A high-confidence detection with no ground-truth box."""

    image: ImageMatches
    prediction_index: int
    window: Window
    data_url: str


def select_worst_images(
    images: list[ImageErrors], errors: list[list[ErrorRecord]]
) -> list[GalleryImage]:
    """Select images by error count: overall, per type, then per class and type."""
    overall = Counter(
        {index: len(image_errors) for index, image_errors in enumerate(errors) if image_errors}
    )
    by_type: defaultdict[ErrorType, Counter[int]] = defaultdict(Counter)
    by_class_and_type: defaultdict[tuple[int, ErrorType], Counter[int]] = defaultdict(Counter)
    for index, image_errors in enumerate(errors):
        for error in image_errors:
            by_type[error.error_type][index] += 1
            by_class_and_type[error.class_id, error.error_type][index] += 1

    candidates = _get_top_indices(overall, _TOP_OVERALL)
    for counts in by_type.values():
        candidates += _get_top_indices(counts, _TOP_PER_TYPE)
    # Round-robin, so that each class gets one image before any gets two.
    by_frequency = sorted(by_class_and_type.values(), key=Counter.total, reverse=True)
    rankings = [_get_top_indices(counts, _TOP_PER_CLASS_AND_TYPE) for counts in by_frequency]
    for batch in zip_longest(*rankings):
        candidates += [index for index in batch if index is not None]
    selected = sorted(
        list(dict.fromkeys(candidates))[:MAX_IMAGES], key=lambda index: -overall[index]
    )

    def render_image(index: int) -> GalleryImage:
        data_url = encode_gallery_image(images[index].matches)
        return GalleryImage(images[index], errors[index], data_url)

    with ThreadPoolExecutor(count_usable_cores()) as pool:
        return list(pool.map(render_image, selected))


def encode_gallery_image(matches: ImageMatches) -> str:
    return _encode_crops(matches, [(0, 0, *matches.size)], _MAX_IMAGE_SIDE)[0]


def find_suspected_label_errors(
    images: list[ImageErrors], errors: list[list[ErrorRecord]], min_score: float
) -> tuple[list[SuspectedLabelError], int]:
    """Return the highest-scoring suspected label errors, and the total count."""
    candidates = []
    for index, image_errors in enumerate(errors):
        scores = images[index].matches.predictions.scores
        for error in image_errors:
            if (
                error.error_type == ErrorType.BACKGROUND
                and scores[error.prediction_index] >= min_score
            ):
                candidates.append((scores[error.prediction_index], index, error.prediction_index))
    rows_by_image = defaultdict(list)
    for _, index, prediction_index in sorted(candidates, reverse=True)[:MAX_SUSPECTS]:
        rows_by_image[index].append(prediction_index)

    def render_suspects(index: int) -> list[SuspectedLabelError]:
        matches, rows = images[index].matches, rows_by_image[index]
        windows = [_compute_crop_window(matches, prediction_index) for prediction_index in rows]
        data_urls = _encode_crops(matches, windows, _MAX_CROP_SIDE)
        return [
            SuspectedLabelError(matches, *parts)
            for parts in zip(rows, windows, data_urls, strict=True)
        ]

    with ThreadPoolExecutor(count_usable_cores()) as pool:
        rendered = [
            suspect
            for image_errors in pool.map(render_suspects, rows_by_image)
            for suspect in image_errors
        ]
    rendered.sort(key=lambda suspect: -suspect.image.predictions.scores[suspect.prediction_index])
    return rendered, len(candidates)


def _get_top_indices(counts: Counter[int], limit: int) -> list[int]:
    return [index for index, _ in counts.most_common(limit)]


def _compute_crop_window(matches: ImageMatches, prediction_index: int) -> Window:
    x1, y1, x2, y2 = matches.predictions.boxes[prediction_index].tolist()
    margin = _CROP_MARGIN * max(x2 - x1, y2 - y1) + 8
    width, height = matches.size
    return (
        max(0, x1 - margin),
        max(0, y1 - margin),
        min(width, x2 + margin),
        min(height, y2 + margin),
    )


def _encode_crops(matches: ImageMatches, windows: list[Window], longest_side: int) -> list[str]:
    """Encode each window of the EXIF-oriented image as a JPEG data URL."""
    scales = [min(1, longest_side / max(x2 - x1, y2 - y1)) for x1, y1, x2, y2 in windows]
    width, height = matches.size
    max_pixels = max(width * height, EngineConfig.max_pixels)  # a server may have allowed more
    decode_size = round(width * max(scales)), round(height * max(scales))
    image = Image.fromarray(load_image(matches.image, max_pixels, lambda _: decode_size).pixels)
    scale_x, scale_y = image.width / width, image.height / height  # decoding may downscale

    data_urls = []
    for (x1, y1, x2, y2), scale in zip(windows, scales, strict=True):
        crop = (
            x1 * scale_x,
            y1 * scale_y,
            min(x2 * scale_x, image.width),
            min(y2 * scale_y, image.height),
        )
        size = max(1, round((x2 - x1) * scale)), max(1, round((y2 - y1) * scale))
        file = io.BytesIO()
        image.resize(size, Image.Resampling.BILINEAR, crop).save(file, "JPEG", quality=75)
        data_urls.append("data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode())
    return data_urls
