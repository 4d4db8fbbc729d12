"""Data augmentation: random scaling, translation, flipping and color jitter."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.ops import box_area
from torchvision.transforms import v2

from peakbox.card import InputSpec, Resize
from peakbox.config import EngineConfig
from peakbox.datasets import Sample
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.inputs import load_image
from peakbox.imaging.resize import (
    compute_min_decode_size,
    compute_transform,
    preprocess_image,
    select_input_shape,
)
from peakbox.type_aliases import Size
from peakbox_models.trainable import GroundTruthBatch

Flips = Literal["none", "horizontal", "both"]
Quad = tuple[int, int, int, int]

MAX_ZOOM = 1.35  # in or out
MAX_STRETCH = 1.1
MAX_SHIFT = 0.1  # a fraction of the image, beyond the range that the zoom allows
MIN_VISIBLE_FRACTION = 0.25  # of a cropped box's area
# No hue jitter, since color may distinguish two classes.
_COLOR_JITTER = v2.ColorJitter(brightness=0.25, contrast=0.25, saturation=0.25)


class Example(NamedTuple):
    image: Tensor  # uint8 [H, W, 3]
    region: Tensor
    targets: Tensor  # [B, 5]: x1, y1, x2, y2 in input pixels, and the class


class Batch(NamedTuple):
    images: Tensor
    regions: Tensor
    targets: GroundTruthBatch


def collate_examples(examples: Sequence[Example]) -> Batch:
    images, regions, targets = zip(*examples, strict=True)
    return Batch(torch.stack(images), torch.stack(regions), GroundTruthBatch.from_rows(targets))


def fix_input_shape(spec: InputSpec, samples: Sequence[Sample]) -> InputSpec:
    """Return `spec` with a static shape for batching: the most common among `samples`."""
    shapes = Counter(select_input_shape(sample.size, spec) for sample in samples if sample.size)
    return spec.to_static(*shapes.most_common(1)[0][0])


def compute_box_sizes(spec: InputSpec, samples: Sequence[Sample]) -> Tensor:
    """Return each box's width and height in input pixels, as [B, 2]."""
    sizes = []
    for sample in samples:
        assert sample.size
        transform = compute_transform(sample.size, spec)
        scale_x, scale_y = transform.width / sample.size[0], transform.height / sample.size[1]
        sizes += [
            ((b.x2 - b.x1) * scale_x, (b.y2 - b.y1) * scale_y) for b in sample.boxes if not b.crowd
        ]
    return torch.tensor(sizes)


class AugmentedDataset(Dataset[Example]):
    def __init__(self, samples: Sequence[Sample], spec: InputSpec, flips: Flips) -> None:
        self.samples, self.spec = samples, fix_input_shape(spec, samples)
        self.flip = v2.Compose(
            [
                v2.RandomHorizontalFlip(0.5 * (flips != "none")),
                v2.RandomVerticalFlip(0.5 * (flips == "both")),
            ]
        )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Example:
        image, boxes, classes = self._load_sample(self.samples[index])
        original_areas = box_area(boxes)
        window, region = _sample_random_crop((image.shape[2], image.shape[1]), self.spec)
        image, boxes = self.flip([v2.functional.crop(part, *window) for part in (image, boxes)])
        visible = box_area(boxes) > MIN_VISIBLE_FRACTION * original_areas

        x1, y1, x2, y2 = region
        resize = Resize(mode="stretch", filter=self.spec.resize.filter)
        crop = DecodedImage.from_pixels(image.permute(1, 2, 0).contiguous().numpy())
        resized = preprocess_image(
            crop, InputSpec(width=x2 - x1, height=y2 - y1, resize=resize)
        ).pixels
        fill = torch.tensor(self.spec.resize.fill, dtype=torch.uint8)
        pixels = fill.repeat(self.spec.height, self.spec.width, 1)
        chw_image = torch.tensor(resized).permute(2, 0, 1).contiguous()
        pixels[y1:y2, x1:x2] = _COLOR_JITTER(chw_image).permute(1, 2, 0)
        scale = torch.tensor([(x2 - x1) / crop.size[0], (y2 - y1) / crop.size[1]] * 2)
        targets = torch.cat([boxes * scale + torch.tensor([x1, y1] * 2), classes], 1)
        return Example(pixels, torch.tensor(region, dtype=torch.int32), targets[visible])

    def _load_sample(self, sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
        """Return the image [3, H, W], possibly downscaled, with its boxes and classes."""

        def compute_decode_size(size: Size) -> Size:
            width, height = compute_min_decode_size(size, self.spec)
            return round(width * MAX_ZOOM), round(height * MAX_ZOOM)

        decoded = load_image(sample.image, EngineConfig.max_pixels, compute_decode_size)
        image = torch.from_numpy(decoded.pixels).permute(2, 0, 1)
        # A crowd box contains many objects, so it is not a training target.
        rows = [(b.x1, b.y1, b.x2, b.y2, b.class_id) for b in sample.boxes if not b.crowd]
        corners, classes = torch.tensor(rows, dtype=torch.float).view(-1, 5).split(4, 1)
        scale = (image.shape[2] / decoded.size[0], image.shape[1] / decoded.size[1])
        boxes = tv_tensors.BoundingBoxes(
            corners * torch.tensor(scale * 2), format="XYXY", canvas_size=image.shape[1:]
        )
        return image, v2.functional.clamp_bounding_boxes(boxes), classes


def _sample_random_crop(size: Size, spec: InputSpec) -> tuple[Quad, Quad]:
    """Return a crop (top, left, height, width) and the input region that it fills.

    The position is random: with fixed padding, the network would overfit to it and fail on images
    with another aspect ratio.
    """
    zoom, stretch, shift_x, shift_y = (2 * torch.rand(4) - 1).tolist()
    transform = compute_transform(size, spec)

    def compute_span(source_size: int, scaled_size: float, input_size: int, shift: float) -> Quad:
        """Map `source_size` pixels to `scaled_size` of `input_size`, along one axis."""
        max_offset = abs(input_size - scaled_size) / 2 + MAX_SHIFT * min(input_size, scaled_size)
        start = (input_size - scaled_size) / 2 + shift * max_offset
        first = min(max(round(start), 0), input_size - 1)
        last = min(max(round(start + scaled_size), first + 1), input_size)
        crop_start = min(
            max(round((first - start) / scaled_size * source_size), 0), source_size - 1
        )
        crop_size = min(
            max(round((last - first) / scaled_size * source_size), 1), source_size - crop_start
        )
        return crop_start, crop_size, first, last

    scaled_width = transform.width * MAX_ZOOM**zoom * MAX_STRETCH**stretch
    scaled_height = transform.height * MAX_ZOOM**zoom
    left, width, x1, x2 = compute_span(size[0], scaled_width, spec.width, shift_x)
    top, height, y1, y2 = compute_span(size[1], scaled_height, spec.height, shift_y)
    return (top, left, height, width), (x1, y1, x2, y2)
