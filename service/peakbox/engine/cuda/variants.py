"""The configurations in which a model can run on CUDA, and the graph for each."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx.helper import make_node, make_tensor_value_info

from peakbox.card import METADATA_KEY, Card, FrozenModel
from peakbox.engine.cuda.graph import clamp_top_k_inputs, prevent_constant_classes, replace_equal
from peakbox.onnx_utils.fp16 import convert_to_fp16
from peakbox.onnx_utils.network import WEIGHT_LAYERS, find_last_dense_layers

CONVOLUTIONS = {"Conv", "ConvTranspose"}


class CudaConfig(FrozenModel):
    fp16: bool = False  # the network is converted at load; decoding stays float32
    nhwc: bool = False  # the provider's `prefer_nhwc`

    def __str__(self) -> str:
        changes = ["float16"] * self.fp16 + ["NHWC layout"] * self.nhwc
        return f"in {' and '.join(changes)}" if changes else "as exported"


BASELINE = CudaConfig()


@dataclass(frozen=True)
class PreparedGraph:
    model: onnx.ModelProto
    serialized: bytes

    def find_weights(self, op_types: set[str]) -> list[onnx.TensorProto]:
        """Return the initializers that are used only as the weights of `op_types` layers.

        ONNX Runtime may reshape any other under its own name, and a shared copy would undo that.
        """
        weight_names, other_names = set(), set()
        for node in self.model.graph.node:
            for index, name in enumerate(node.input):
                if node.op_type in op_types and index == 1:
                    weight_names.add(name)
                else:
                    other_names.add(name)
        names = weight_names - other_names
        return [tensor for tensor in self.model.graph.initializer if tensor.name in names]


class GraphVariants:
    """One file's graph in each precision, prepared on first use."""

    def __init__(self, path: Path) -> None:
        self._source = onnx.load(path, format="protobuf")
        self._graphs: dict[bool, PreparedGraph] = {}

    def prepare_graph(self, fp16: bool) -> PreparedGraph:
        if fp16 not in self._graphs:
            if fp16:
                converted = ir.from_proto(self._source)
                convert_to_fp16(converted)
                model = ir.to_proto(converted)
            else:
                model = onnx.ModelProto()
                model.CopyFrom(self._source)
            clamp_top_k_inputs(model)
            prevent_constant_classes(model)
            if is_cuda_12_build():
                replace_equal(model)
            self._graphs[fp16] = PreparedGraph(model, model.SerializeToString())
        return self._graphs[fp16]

    def find_shared_weights(self, config: CudaConfig) -> list[onnx.TensorProto]:
        """Return the weights to share. An NHWC convolution makes its own transposed copy."""
        op_types = WEIGHT_LAYERS - CONVOLUTIONS if config.nhwc else WEIGHT_LAYERS
        return self.prepare_graph(config.fp16).find_weights(op_types)

    def count_convolution_bytes(self, fp16: bool) -> int:
        return sum(
            map(onnx.TensorProto.ByteSize, self.prepare_graph(fp16).find_weights(CONVOLUTIONS))
        )

    def count_shapes(self) -> int:
        metadata = {entry.key: entry.value for entry in self._source.metadata_props}
        return len(Card.model_validate_json(metadata[METADATA_KEY]).input.list_variants())

    @cached_property
    def probe_names(self) -> list[str]:
        """The network's last feature maps, which have these names in every precision."""
        layers = find_last_dense_layers(ir.from_proto(self._source).graph)
        return [name for layer in layers if (name := layer.outputs[0].name)]

    def serialize_probes(self) -> bytes:
        """Return bytes that, appended to a serialized model, add each probe as a float32 output.

        Protocol Buffers merge concatenated messages, which saves serializing the weights again.
        """
        probes = onnx.ModelProto()
        for name in self.probe_names:
            output_name, float32 = f"{name}.probe", onnx.TensorProto.FLOAT
            probes.graph.node.append(make_node("Cast", [name], [output_name], to=float32))
            probes.graph.output.append(make_tensor_value_info(output_name, float32, None))
        return bytes(probes.SerializeToString())


def is_cuda_12_build() -> bool:
    return bool(ort.cuda_version.startswith("12."))
