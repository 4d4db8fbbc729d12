"""Layouts: the conventions by which detectors arrange their outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from peakbox.card import CandidateLimit
from peakbox.errors import BadParameter
from peakbox_models.architecture import InferenceDefaults
from peakbox_models.heads import HeadOutput
from peakbox_models.layouts.output_spec import OutputSlice, OutputSpec
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs, Network

Outputs = Mapping[str, Tensor]
DecodeFunction = Callable[[HeadOutputs, DecodeContext], Candidates]


@dataclass(frozen=True)
class SampleOutputs:
    """A network's outputs for a batch of two images of `width` x `height`."""

    outputs: Outputs
    width: int
    height: int
    metadata: Mapping[str, str] = field(default_factory=dict)  # of an ONNX file
    class_count: int | None = None  # needed if the outputs hold class IDs, not scores

    def __str__(self) -> str:
        return ", ".join(f"{name} {list(output.shape)}" for name, output in self.outputs.items())

    def validate_slices(self, slices: tuple[OutputSlice, ...]) -> None:
        for output_slice in slices:
            if output_slice.name not in self.outputs:
                raise BadParameter(f"there is no output {output_slice.name} with a batch axis")


@dataclass(frozen=True)
class OutputDecoder:
    """Converts one network's outputs to candidate boxes."""

    class_count: int
    # Export verification scales tolerance by a head's maximum, so pixel coordinates and scores must
    # be separate heads.
    extract_heads: Callable[[Outputs], Outputs]
    decode: DecodeFunction
    selects_top_queries: bool = False  # see `Network`
    candidate_limit: CandidateLimit | None = None  # see `Network`
    # The equivalent spec, which --outputs can override.
    spec: OutputSpec | None = None
    defaults: InferenceDefaults | None = None  # overrides the layout's defaults
    assumptions: tuple[str, ...] = ()  # printed on export, with the overriding options


@dataclass(frozen=True)
class Layout:
    name: str
    output_summary: str  # for error messages
    defaults: InferenceDefaults
    match_outputs: Callable[[SampleOutputs], OutputDecoder | None]  # None on a mismatch
    toolkit_name: str = ""  # the source of `defaults`


class WrappedNetwork(Network):
    """Adapts any module and its `OutputDecoder` to the `Network` interface."""

    def __init__(self, module: nn.Module, decoder: OutputDecoder) -> None:
        super().__init__()
        self.module = module
        self.decoder = decoder
        self.num_classes = decoder.class_count
        self.selects_top_queries = decoder.selects_top_queries
        self.candidate_limit = decoder.candidate_limit

    def compute_heads(self, x: Tensor) -> HeadOutputs:
        heads = self.decoder.extract_heads(flatten_outputs(self.module(x)))
        return {name: HeadOutput(head) for name, head in heads.items()}

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        return self.decoder.decode(maps, context)


def flatten_outputs(result: object, name: str = "") -> dict[str, Tensor]:
    """Flatten a module's `result` by name. A list under `cls` becomes `cls.0`, `cls.1`, ..."""
    if isinstance(result, Tensor):
        return {name or "output": result}
    if isinstance(result, list | tuple):
        result = dict(enumerate(result))
    tensors: dict[str, Tensor] = {}
    for key, value in result.items() if isinstance(result, Mapping) else ():
        tensors |= flatten_outputs(value, f"{name}.{key}".removeprefix("."))
    return tensors


def create_head_extractor(names: Mapping[str, str]) -> Callable[[Outputs], Outputs]:
    """Return a function that renames outputs. `names` maps head names to output names."""
    return lambda outputs: {head: outputs[name] for head, name in names.items()}


def are_probabilities(values: Tensor) -> bool:
    # ONNX Runtime's sigmoid can exceed [0, 1] by a rounding error.
    return bool(((values > -1e-5) & (values < 1 + 1e-5)).all())


def are_integers(values: Tensor) -> bool:
    return bool((values == values.round()).all())


def is_center_format(boxes: Tensor) -> bool:
    """Return whether `boxes` are likely cxcywh: w < cx is common, whereas x2 < x1 is rare."""
    return bool((boxes[..., 2:] < boxes[..., :2]).float().mean() > 0.1)
