"""Rewriting of a static-shape graph to accept any batch size and smaller images.

An exporter bakes the shape into Reshape targets and constants such as the anchor grid, where 80
feature map rows cannot be told from 80 classes. So shapes are propagated from a symbolic input
whose batch size, row count and column count are large primes. The factors of any size in the graph
then show what it depends on.

A batch axis of size 1 cannot be tracked. In that case the batch always stays outermost in the first
axis, and a node that operates on that axis is rewritten to operate per image.

This is a heuristic that an unusual graph can defeat. The caller must verify the result.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import onnx
import onnx_ir as ir

from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.onnx_utils.passes import clean_up_graph
from peakbox.onnx_utils.values import get_constant
from peakbox_export.graph.trace import OPSET

BATCH_PRIME, ROW_PRIME, COLUMN_PRIME = 10007, 10009, 10037
_RESHAPE_OPS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_BROADCAST_OPS = {"Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Where", "And", "Or", "MatMul"}
_BROADCAST_OPS |= {"Equal", "Less", "Greater", "Gemm"}
_NON_BROADCAST_OPS = {"Concat", "GatherElements"}  # input shapes must match, even at size 1

Shape = list[int]


@dataclass(frozen=True)
class Grid:
    """The input size, in cells of the coarsest feature map."""

    stride: int
    rows: int
    columns: int
    axes: tuple[int, int]  # the input's height and width axes


def make_axes_dynamic(model: ir.Model, grid: Grid | None) -> list[Shape]:
    """Make the batch axis dynamic, and with `grid` also the height and width.

    Constants must be folded and every value must have a static shape. Return the outputs' symbolic
    shapes.
    """
    nodes = list(model.graph)
    propagator = _ShapePropagator(model.graph, grid)
    for node in nodes:
        if any(value in propagator.shapes for value in node.inputs):
            propagator.propagate_node(node)
    clean_up_graph(model)
    return [propagator.shapes[output] for output in model.graph.outputs]


def evaluate_symbolic_size(symbolic: int, rows: int, columns: int) -> int:
    """Return the value of a symbolic size for an input of `rows` by `columns` cells."""
    size = _get_coefficient(symbolic)
    if symbolic % ROW_PRIME == 0:
        size = size * rows
    return size * columns if symbolic % COLUMN_PRIME == 0 else size


class _ShapePropagator:
    def __init__(self, graph: ir.Graph, grid: Grid | None) -> None:
        self.builder, self.grid, self.outputs = GraphBuilder(graph, "freed"), grid, graph.outputs
        (image,) = graph.inputs
        self.batch_size, *rest = _get_static_shape(image)
        symbolic = [BATCH_PRIME, *rest]
        self.counts = {BATCH_PRIME: self.builder.add_node("Shape", image, end=1)}
        if grid:
            for prime, axis in zip((ROW_PRIME, COLUMN_PRIME), grid.axes, strict=True):
                symbolic[axis] = prime * grid.stride
                side = self.builder.add_node("Shape", image, start=axis, end=axis + 1)
                self.counts[prime] = self.builder.add_node("Div", side, [grid.stride])
        # Of the dynamic values.
        self.shapes: dict[ir.Value | None, Shape] = {image: symbolic}
        # If the batch is merged into another axis: how many times it repeats along that axis.
        self.repeats: dict[ir.Value | None, int] = {image: 1}

    def propagate_node(self, node: ir.Node) -> None:
        """Rewrite any static size in `node`, and record its outputs' symbolic shapes."""
        repeats = next(self.repeats[value] for value in node.inputs if value in self.repeats)
        if node.op_type in _RESHAPE_OPS:
            shape, repeats = self._infer_reshape_output(node)
            self._rewrite_reshape(node, shape)
            shapes = [shape]
        elif node.op_type == "Resize" and len(node.inputs) == 4 and node.inputs[3] is not None:
            shapes = [self._rewrite_resize(node)]
        elif self.batch_size == 1 and self._operates_on_first_axis(node):
            self._apply_per_image(node)
            return
        else:
            if node.op_type in _BROADCAST_OPS | _NON_BROADCAST_OPS:
                self._adapt_constants(node, repeats)
            elif node.op_type == "Expand":
                self._rewrite_expand(node)
            elif node.op_type == "Slice":
                self._rewrite_slice(node)
            elif node.op_type == "Gather":
                self._rewrite_gather(node)
            shapes = self._infer_output_shapes(node)
        for output, shape in zip(node.outputs, shapes, strict=True):
            self.shapes[output], self.repeats[output] = shape, repeats
        if node.op_type == "Gather" and shapes[0][0] == 1 and self.batch_size == 1:
            # `anchors[:, indices]` has moved the batch to the second axis.
            self._reshape_for_consumers(
                node.outputs[0], [BATCH_PRIME, *_get_static_shape(node.outputs[0])[1:]]
            )

    def _operates_on_first_axis(self, node: ir.Node) -> bool:
        rank = len(_get_static_shape(node.inputs[0]))
        if node.op_type == "Transpose":
            return node.attributes.get_ints("perm", [-1])[0] != 0
        if node.op_type == "Slice":
            return any(axis % rank == 0 for axis in _get_slice_axes(node))
        if node.op_type == "Gather" and node.inputs[1] in self.shapes:
            return False
        has_axis = node.op_type in ("Gather", "Split", "Concat")
        return has_axis and node.attributes.get_int("axis", 0) % rank == 0

    def _apply_per_image(self, node: ir.Node) -> None:
        """Split out a batch axis before `node`, and merge it back afterwards."""
        rank = len(_get_static_shape(node.inputs[0]))
        for index, value in enumerate(node.inputs):
            if value in self.shapes:
                first, *rest = self.shapes[value]
                shape = [BATCH_PRIME, first // BATCH_PRIME, *rest]
                self._replace_input(node, index, self._insert_reshape(value, shape), shape)
        if node.op_type == "Transpose":
            order = node.attributes.get_ints("perm") or range(rank - 1, -1, -1)
            node.attributes.add(ir.AttrInt64s("perm", [0, *(axis + 1 for axis in order)]))
        elif node.op_type == "Slice":
            axes = [axis % rank + 1 for axis in _get_slice_axes(node)]
            node.resize_inputs(max(4, len(node.inputs)))
            node.replace_input_with(3, self._create_constant(axes))
        else:
            node.attributes.add(ir.AttrInt64("axis", 1))
        for output, (_, first, *rest) in zip(
            node.outputs, self._infer_output_shapes(node), strict=True
        ):
            self._reshape_for_consumers(output, [BATCH_PRIME * first, *rest])

    def _reshape_for_consumers(self, value: ir.Value, shape: Shape) -> None:
        """Make all consumers of `value` read it reshaped to `shape`."""
        consumers = list(value.uses())
        reshaped = self._insert_reshape(value, shape)
        reshaped.type, reshaped.shape = value.type, value.shape
        self.shapes[reshaped], self.repeats[reshaped] = shape, 1
        for consumer, index in consumers:
            consumer.replace_input_with(index, reshaped)
        if value in self.outputs:
            self.outputs[self.outputs.index(value)] = reshaped
            value.name, reshaped.name = reshaped.name, value.name

    def _insert_reshape(self, value: ir.Value | None, shape: Shape) -> ir.Value:
        assert value is not None
        return self.builder.add_node("Reshape", value, self._build_shape_vector(shape))

    def _infer_output_shapes(self, node: ir.Node) -> list[Shape]:
        types, constants = {}, {}
        for value in filter(None, node.inputs):
            assert value.name is not None
            assert value.dtype is not None
            shape = self.shapes[value] if value in self.shapes else _get_static_shape(value)
            types[value.name] = onnx.helper.make_tensor_type_proto(value.dtype, shape)
            if (values := ir.convenience.get_const_tensor(value)) is not None and len(shape) < 2:
                constants[value.name] = ir.serde.serialize_tensor(values)
        schema = onnx.defs.get_schema(node.op_type, OPSET, node.domain)
        output_types = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, constants
        )
        dimensions = [
            output_types[output.name or ""].tensor_type.shape.dim for output in node.outputs
        ]
        return [[dimension.dim_value for dimension in shape] for shape in dimensions]

    def _infer_reshape_output(self, node: ir.Node) -> tuple[Shape, int]:
        """Return the symbolic shape after a reshape, and the batch's repeat count in it."""
        source = node.inputs[0]
        before, after, symbolic = (
            _get_static_shape(source),
            _get_static_shape(node.outputs[0]),
            self.shapes[source],
        )
        shape, repeats = list(after), 1
        for axis, size in enumerate(symbolic):
            prefix_size = math.prod(before[:axis])
            if size % BATCH_PRIME == 0:
                batch_prefix_size = prefix_size * self.repeats[source]
                target = _find_batch_axis(after, batch_prefix_size, self.batch_size)
                shape[target] = shape[target] // self.batch_size * BATCH_PRIME
                repeats = batch_prefix_size // math.prod(after[:target])
            if size % ROW_PRIME == 0 or size % COLUMN_PRIME == 0:
                assert self.grid is not None
                overlapping = _find_overlapping_axes(after, prefix_size, prefix_size * before[axis])
                for prime, count, target in _assign_spatial_axes(
                    size, after, overlapping, self.grid
                ):
                    shape[target] = shape[target] // count * prime
        return shape, repeats

    def _rewrite_reshape(self, node: ir.Node, shape: Shape) -> None:
        # 0 copies a size, which shape inference can follow. -1 takes the remainder.
        source = self.shapes[node.inputs[0]]
        kept = [
            _is_dynamic(size) and source[axis : axis + 1] == [size]
            for axis, size in enumerate(shape)
        ]
        sizes = [0 if keep else size for keep, size in zip(kept, shape, strict=True)]
        if sum(map(_is_dynamic, sizes)) == 1:
            sizes = [-1 if _is_dynamic(size) else size for size in sizes]
        node.op_type = "Reshape"
        node.attributes.clear()
        node.resize_inputs(2)
        node.replace_input_with(1, self._build_shape_vector(sizes))

    def _rewrite_resize(self, node: ir.Node) -> Shape:
        source = node.inputs[0]
        sizes = zip(
            self.shapes[source],
            _get_static_shape(source),
            _get_static_shape(node.outputs[0]),
            strict=True,
        )
        shape = [symbolic * after // before for symbolic, before, after in sizes]
        node.attributes.pop("axes", None)
        node.replace_input_with(3, self._build_shape_vector(shape))
        return shape

    def _rewrite_expand(self, node: ir.Node) -> None:
        sizes = _get_static_shape(node.outputs[0])
        for axis, size in enumerate(reversed(self.shapes[node.inputs[0]]), 1):
            if _is_dynamic(size):
                sizes[-axis] = 1
        node.replace_input_with(1, self._build_shape_vector(sizes))

    def _rewrite_slice(self, node: ir.Node) -> None:
        """Restore open-ended slices, which simplifiers replace with the static axis size."""
        source = node.inputs[0]
        ends = _get_constant_values(node.inputs[2])
        for index, axis in enumerate(_get_slice_axes(node)):
            if (
                _is_dynamic(self.shapes[source][axis])
                and ends[index] == _get_static_shape(source)[axis]
            ):
                ends[index] = np.iinfo(np.int64).max
                node.replace_input_with(2, self._create_constant(ends))

    def _rewrite_gather(self, node: ir.Node) -> None:
        """Rewrite `rows[image, indices]`, which PyTorch exports with flattened batch indices."""
        rows, indices = node.inputs
        axis = node.attributes.get_int("axis", 0)
        if (
            rows not in self.shapes
            or indices not in self.shapes
            or self.shapes[rows][axis] % BATCH_PRIME
        ):
            return
        op = self.builder.add_node
        count, end = (
            _get_static_shape(rows)[axis],
            self._build_shape_vector([self.shapes[rows][axis]]),
        )
        starts = op("Range", np.array(0), op("Squeeze", end), np.array(count))
        by_image = self._insert_reshape(indices, [BATCH_PRIME, -1])
        moved = op("Add", by_image, op("Unsqueeze", starts, [1]))
        self._replace_input(
            node, 1, self._insert_reshape(moved, self.shapes[indices]), self.shapes[indices]
        )

    def _adapt_constants(self, node: ir.Node, repeats: int) -> None:
        """Tile each constant input over the batch, and crop it to the actual grid."""
        dynamic_input = max(
            (value for value in node.inputs if value in self.repeats),
            key=lambda value: (len(self.shapes[value]), math.prod(self.shapes[value])),
        )
        symbolic, static = self.shapes[dynamic_input], _get_static_shape(dynamic_input)
        for index, constant in enumerate(node.inputs):
            if constant is None or constant in self.shapes or (node.op_type, index) == ("Gemm", 1):
                continue
            shape, adapted = _get_static_shape(constant), constant
            matrix_axes = 2 if node.op_type == "MatMul" else 0
            for axis in range(-min(len(shape), len(static)), -matrix_axes):
                broadcasts = shape[axis] == 1 and node.op_type not in _NON_BROADCAST_OPS
                if _is_dynamic(symbolic[axis]) and shape[axis] == static[axis] and not broadcasts:
                    indices = self._build_constant_indices(symbolic[axis], static[axis], repeats)
                    adapted = self.builder.add_node("Gather", adapted, indices, axis=axis)
                    shape[axis] = symbolic[axis]
            if adapted is not constant:
                self._replace_input(node, index, adapted, shape)

    def _build_constant_indices(self, symbolic: int, static: int, repeats: int) -> ir.Value:
        """Map each index on a dynamic axis to an index into a constant of static shape."""
        op = self.builder.add_node
        if symbolic % BATCH_PRIME == 0:
            first_image_indices = np.arange(static).reshape(repeats, self.batch_size, -1)[:, :1]
            return op(
                "Reshape",
                op("Expand", first_image_indices, self._build_shape_vector([1, BATCH_PRIME, 1])),
                [-1],
            )
        if symbolic % (ROW_PRIME * COLUMN_PRIME):
            return op("Slice", np.arange(static), [0], self._build_shape_vector([symbolic]))
        # The cells of each pyramid level, finest first, in row-major order.
        assert self.grid is not None
        levels, start = [], 0
        for scale in _infer_level_scales(_get_coefficient(symbolic)):
            rows, columns = scale * self.grid.rows, scale * self.grid.columns
            cells = start + np.arange(rows * columns).reshape(rows, columns)
            kept = op(
                "Slice",
                cells,
                [0, 0],
                self._build_shape_vector([scale * ROW_PRIME, scale * COLUMN_PRIME]),
            )
            levels.append(op("Reshape", kept, [-1]))
            start += cells.size
        return op("Concat", *levels, axis=0)

    def _replace_input(self, node: ir.Node, index: int, value: ir.Value, shape: Shape) -> None:
        old = node.inputs[index]
        assert old is not None
        value.type, self.shapes[value] = old.type, shape
        node.replace_input_with(index, value)

    def _build_shape_vector(self, symbolic: Shape) -> ir.Value:
        """Return a vector that the graph computes from its input shape at run time."""
        if not any(map(_is_dynamic, symbolic)):
            return self._create_constant(symbolic)
        sizes = []
        for size in symbolic:
            real = self.builder.add_constant([_get_coefficient(size)])
            for prime, count in self.counts.items():
                if _is_dynamic(size) and size % prime == 0:
                    real = self.builder.add_node("Mul", real, count)
            sizes.append(real)
        return self.builder.add_node("Concat", *sizes, axis=0)

    def _create_constant(self, values: list[int]) -> ir.Value:
        value = self.builder.add_constant(values)
        value.dtype, value.shape = ir.DataType.INT64, ir.Shape([len(values)])
        return value


def _find_batch_axis(shape: Shape, prefix_size: int, batch_size: int) -> int:
    """Return the axis of `shape` holding the batch, given the product of earlier sizes."""
    return next(
        axis
        for axis in range(len(shape))
        if prefix_size * batch_size <= math.prod(shape[: axis + 1])
    )


def _find_overlapping_axes(shape: Shape, start: int, stop: int) -> list[int]:
    """Return the axes whose range of cumulative size overlaps `start` to `stop`."""
    return [
        axis
        for axis in range(len(shape))
        if math.prod(shape[:axis]) < stop and math.prod(shape[: axis + 1]) > start
    ]


def _assign_spatial_axes(
    symbolic: int, shape: Shape, axes: list[int], grid: Grid
) -> list[tuple[int, int, int]]:
    """Return (prime, cell count, target axis) for each spatial factor of `symbolic`."""
    sides = [(ROW_PRIME, grid.rows), (COLUMN_PRIME, grid.columns)]
    sides = [(prime, count) for prime, count in sides if symbolic % prime == 0]
    if len(sides) == 2:
        for first, second in reversed(list(pairwise(axes))):
            # A 2D feature map again.
            if shape[first] * grid.columns == shape[second] * grid.rows:
                return [(ROW_PRIME, grid.rows, first), (COLUMN_PRIME, grid.columns, second)]
    cells = math.prod(count for _, count in sides)
    target = max(axis for axis in axes if shape[axis] % cells == 0)
    return [(prime, count, target) for prime, count in sides]


def _infer_level_scales(cells: int) -> list[int]:
    """Split a cell count into pyramid levels: 21 gives 4x4, 2x2 and 1x1."""
    scales = [scale for scale in (32, 16, 8, 4, 2, 1) if cells & scale**2]
    if sum(scale**2 for scale in scales) != cells:
        raise ValueError(f"A per-cell constant's {cells} rows per cell do not form a pyramid.")
    return scales


def _is_dynamic(size: int) -> bool:
    return size != _get_coefficient(size)


def _get_coefficient(size: int) -> int:
    for prime in (BATCH_PRIME, ROW_PRIME, COLUMN_PRIME):
        if size > 0 and size % prime == 0:
            size //= prime
    return size


def _get_static_shape(value: ir.Value | None) -> Shape:
    if value is None or value.shape is None or not value.shape.is_static():
        raise ValueError(f"The shape of {value and value.name} depends on the image's pixels.")
    return list(value.shape.numpy())


def _get_slice_axes(node: ir.Node) -> list[int]:
    if len(node.inputs) > 3 and node.inputs[3] is not None:
        return _get_constant_values(node.inputs[3])
    return list(range(len(_get_constant_values(node.inputs[1]))))


def _get_constant_values(value: ir.Value | None) -> list[int]:
    values = get_constant(value)
    if values is None:
        raise ValueError(f"{value and value.name} is not a constant.")
    return list(values.tolist())
