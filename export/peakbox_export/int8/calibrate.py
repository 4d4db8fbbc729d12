"""Calibration: activation statistics on sample images."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from peakbox.engine.session import stack_inputs
from peakbox.imaging.resize import PreprocessedImage
from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.type_aliases import Float32Array
from peakbox_export.graph.session import create_model_session
from peakbox_export.int8.layers import to_layer

# A range covers the extremes of this fraction of the images. Covering all would spend most of the
# 256 levels on one outlier.
_RANGE_QUANTILE = 0.75


@dataclass(frozen=True)
class ChannelStatistics:
    """Statistics of one tensor. `low`, `high`: [images, channels]; `mean`: [channels]."""

    low: Float32Array
    high: Float32Array
    mean: Float32Array
    element_count: int  # per image

    def divide_by(self, divisors: Float32Array) -> "ChannelStatistics":
        return ChannelStatistics(
            self.low / divisors, self.high / divisors, self.mean / divisors, self.element_count
        )

    def compute_magnitudes(self) -> Float32Array:
        magnitudes: Float32Array = np.maximum(-self.low, self.high).max(0)
        return magnitudes

    def compute_range(self) -> tuple[float, float]:
        low, high = self.low.min(1), self.high.max(1)
        return float(np.quantile(low, 1 - _RANGE_QUANTILE)), float(
            np.quantile(high, _RANGE_QUANTILE)
        )


Statistics = dict[str | None, ChannelStatistics]  # by tensor name


def collect_statistics(
    model: ir.Model, values: Iterable[ir.Value], images: Iterable[PreprocessedImage]
) -> Statistics:
    """Compute statistics of `values`, reduced in the graph so that no activation is kept."""
    probed = model.clone()
    by_name = ir.convenience.create_value_mapping(probed.graph)
    builder = GraphBuilder(probed.graph, "probe")
    names = list(dict.fromkeys(value.name for value in values))
    probed.graph.outputs.clear()
    for name in names:
        value = by_name[name or ""]
        by_channel = _reshape_by_channel(builder, value)
        for reduce in ("ReduceMin", "ReduceMax", "ReduceMean"):
            probed.graph.outputs.append(builder.add_node(reduce, by_channel, [0, 2], keepdims=0))
        probed.graph.outputs.append(builder.add_node("Size", value))
    session = create_model_session(probed)
    runs = [session.run(None, stack_inputs([image])) for image in images]

    statistics: Statistics = {}
    for index, name in enumerate(names):
        low, high, mean, size = ([run[4 * index + part] for run in runs] for part in range(4))
        statistics[name] = ChannelStatistics(
            np.array(low), np.array(high), np.mean(mean, 0), int(max(size))
        )
    return statistics


def _reshape_by_channel(builder: GraphBuilder, value: ir.Value) -> ir.Value:
    """Reshape to [outer, channels, inner]. A tensor next to no layer has one channel."""
    consumer_types = {node.op_type for node in value.consumers() if to_layer(node)}
    producer = value.producer()
    if consumer_types and "Conv" not in consumer_types:
        return builder.add_node("Unsqueeze", builder.add_node("Flatten", value, axis=-1), [2])
    if consumer_types or (producer and producer.op_type == "Conv"):
        return builder.add_reshape(value, 0, 0, -1)
    return builder.add_reshape(value, 1, 1, -1)
