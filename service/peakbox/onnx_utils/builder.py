"""Construction of ONNX nodes and constants."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike


class GraphBuilder:
    """Appends nodes to a graph, with names that start with `prefix`."""

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self._prefix = prefix
        self._graph = graph
        self._name_counter = count()

    def add_node(self, op_type: str, *inputs: ir.Value | ArrayLike, **attributes: Any) -> ir.Value:
        return self.add_multi_output_node(op_type, inputs, attributes, 1)[0]

    def add_multi_output_node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | ArrayLike],
        attributes: dict[str, Any],
        output_count: int,
    ) -> list[ir.Value]:
        values = [x if isinstance(x, ir.Value) else self.add_constant(x) for x in inputs]
        results = [ir.Value(name=self._generate_name()) for _ in range(output_count)]
        self._graph.append(
            ir.node(op_type, values, attributes, outputs=results, name=self._generate_name())
        )
        return results

    def add_constant(self, values: ArrayLike) -> ir.Value:
        array = np.asarray(values)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, order="C")
        name = self._generate_name()
        value = ir.Value(name=name, const_value=ir.tensor(array, name=name))
        self._graph.register_initializer(value)
        return value

    def _generate_name(self) -> str:
        return f"{self._prefix}_{next(self._name_counter)}"

    def add_reshape(self, value: ir.Value, *shape: int) -> ir.Value:
        return self.add_node("Reshape", value, shape)
