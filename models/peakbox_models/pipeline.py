"""A network with the model file's pre- and postprocessing: uint8 images to candidate boxes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from peakbox.boxes import postprocess
from peakbox.card import Normalization
from peakbox.engine.session import stack_inputs
from peakbox.imaging.resize import PreprocessedImage
from peakbox_models.decoding.peaks import select_top_candidates
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs, Network


class Pipeline(nn.Module):
    """Normalizes, runs and decodes. `class_channels` selects classes and renumbers them from 0."""

    mean: Tensor
    scale: Tensor

    def __init__(
        self,
        network: Network,
        normalization: Normalization,
        top_k: int,
        flip: bool = False,
        class_channels: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.network = network
        self.normalization = normalization
        self.top_k = top_k
        self.flip = flip
        self.class_id_by_channel = {channel: index for index, channel in enumerate(class_channels)}
        self.register_buffer("mean", torch.tensor(normalization.mean).view(3, 1, 1) * 255.0)
        self.register_buffer("scale", 1 / (torch.tensor(normalization.std).view(3, 1, 1) * 255.0))
        self.eval()

    def normalize_images(self, images: Tensor, regions: Tensor) -> Tensor:
        """Convert uint8 RGB `images` [N, H, W, 3] to the network's input."""
        x = images.permute(0, 3, 1, 2).float()
        if self.normalization.channels == "bgr":
            x = x.flip(1)
        if any(self.normalization.mean):
            x = x - self.mean
        x = x * self.scale
        x1, y1, x2, y2 = regions.long()[:, :, None, None, None].unbind(1)  # each [N, 1, 1, 1]
        columns = torch.arange(x.shape[3], device=x.device)
        column_mask = (columns >= x1) & (columns < x2)
        if self.normalization.zero_padding:
            rows = torch.arange(x.shape[2], device=x.device)[:, None]
            row_mask = (rows >= y1) & (rows < y2)
            mask = column_mask.float() * row_mask.float()
            x = x * mask
            if self.network.uses_pixel_mask:
                x = torch.cat([x, mask], 1)
        if not self.flip:
            return x
        if self.network.flips_image_region:
            source_columns = torch.where(column_mask, x1 + x2 - 1 - columns, columns)
            return torch.cat([x, x.gather(3, source_columns.expand_as(x))])
        return torch.cat([x, x.flip(3)])

    def decode(self, maps: HeadOutputs, images: Tensor, regions: Tensor) -> Candidates:
        context = DecodeContext(images.shape[2], images.shape[1], regions, self.top_k, self.flip)
        boxes, scores, classes = self.network.decode(maps, context)
        if not self.class_id_by_channel:
            return Candidates(boxes, scores, classes)
        class_ids = [
            self.class_id_by_channel.get(channel, -1) for channel in range(self.network.num_classes)
        ]
        classes = classes.new_tensor(class_ids).index_select(0, classes.flatten()).view_as(classes)
        selected = Candidates(boxes, torch.where(classes >= 0, scores, 0), classes.clamp(min=0))
        return select_top_candidates(selected, scores.shape[1])

    def forward(self, images: Tensor, regions: Tensor) -> tuple[Candidates, list[Tensor]]:
        """Return the candidates, and the dense heads that export verification compares."""
        maps = self.network.compute_heads(self.normalize_images(images, regions))
        return self.decode(maps, images, regions), [head.compute_dense() for head in maps.values()]

    def create_inputs(self, preprocessed: PreprocessedImage) -> list[Tensor]:
        """Return the `images` and `regions` tensors of one image, on the network's device."""
        return [
            torch.tensor(array, device=self.mean.device)
            for array in stack_inputs([preprocessed]).values()
        ]

    def run(self, preprocessed: PreprocessedImage) -> postprocess.Candidates:
        """Return the candidates of one image, in the format that an engine returns."""
        inputs = self.create_inputs(preprocessed)
        candidates = self.decode(
            self.network.compute_heads(self.normalize_images(*inputs)), *inputs
        )
        return postprocess.Candidates(*(tensor[0].cpu().numpy() for tensor in candidates))
