"""ONNX graphs written as Python expressions.

`op.Relu(x - 1.0)` computes nothing: it returns a Value that remembers its node. `build` then collects the nodes
behind the outputs. A Python int becomes an int64 constant and a float a float32, and ONNX mixes no types.

Keep tensors from being empty: OpenVINO skips the work on them, and may go on with what the last call left there.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSET, IR_VERSION = 18, 8
BOOL, UINT8, INT64 = TensorProto.BOOL, TensorProto.UINT8, TensorProto.INT64
FLOAT, DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
_END = 2**31 - 1  # of a slice
_clock = itertools.count()

Shape = Sequence[int | str]  # a name stands for a size that varies


@dataclass(eq=False)
class Node:
    """An operator, or without one a constant or an input."""

    operator: str = ""
    inputs: Sequence["Value | None"] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    outputs: int = 1
    constant: np.ndarray | None = None
    born: int = field(default_factory=_clock.__next__)  # after its inputs, so this orders a graph


class Value:
    """A tensor in a graph."""

    __array_ufunc__ = None  # so that `array * value` comes here, and not to NumPy

    def __init__(self, node: Node, index: int = 0) -> None:
        self.node, self.index = node, index

    def to(self, kind: int) -> "Value":
        return op.Cast(self, to=kind)

    def __getitem__(self, key: Any) -> "Value":
        """As in NumPy, for ints, slices and None. A Value or a list gathers along its axis."""
        result, axis = self, 0
        for part in key if isinstance(key, tuple) else (key,):
            if part is None:
                result = op.Unsqueeze(result, [axis])
            elif not isinstance(part, slice):
                result = op.Gather(result, part, axis=axis)
            elif part != slice(None):
                start, stop = part.start or 0, _END if part.stop is None else part.stop
                result = op.Slice(result, vector(start), vector(stop), [axis], vector(part.step or 1))
            axis += not isinstance(part, int)
        return result

    def __add__(self, other: Any) -> "Value":
        return op.Add(self, other)

    def __sub__(self, other: Any) -> "Value":
        return op.Sub(self, other)

    def __mul__(self, other: Any) -> "Value":
        return op.Mul(self, other)

    def __truediv__(self, other: Any) -> "Value":
        return op.Div(self, other)

    def __floordiv__(self, other: Any) -> "Value":
        """For integers that are not negative."""
        return op.Div(self, other)

    def __lt__(self, other: Any) -> "Value":
        return op.Less(self, other)

    def __gt__(self, other: Any) -> "Value":
        return op.Greater(self, other)

    def __ge__(self, other: Any) -> "Value":
        return op.GreaterOrEqual(self, other)

    def __and__(self, other: Any) -> "Value":
        return op.And(self, other)

    def __invert__(self) -> "Value":
        return op.Not(self)


def as_value(item: Any) -> Value:
    if isinstance(item, Value):
        return item
    array = np.asarray(item)
    return Value(Node(constant=array.astype(np.float32) if array.dtype == np.float64 else array))


def apply(operator: str, inputs: Iterable[Any], attributes: Mapping[str, Any], outputs: int = 1) -> list[Value]:
    node = Node(operator, [None if item is None else as_value(item) for item in inputs], attributes, outputs)
    return [Value(node, index) for index in range(outputs)]


class _Operators:
    """`op.Name(*inputs, **attributes)` for each ONNX operator with one output."""

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: apply(operator, inputs, attributes)[0]


op = _Operators()


def placeholder() -> Value:
    return Value(Node())


def double(number: float) -> Value:
    return Value(Node(constant=np.asarray(number, np.float64)))


def vector(*items: Any) -> Value:
    """Numbers and small Values, one after another."""
    if not any(isinstance(item, Value) for item in items):
        return as_value(items)
    return op.Concat(*(op.Reshape(item, [-1]) if isinstance(item, Value) else [item] for item in items), axis=0)


def any_of(mask: Value) -> Value:
    return op.ReduceMax(mask.to(FLOAT), keepdims=0) > 0.0


def passing(mask: Value) -> Value:
    """The indices where a vector is true. Where it is true nowhere, the first, so that no tensor becomes empty."""
    is_first = op.Range(0, op.Shape(mask)[0], 1) < 1
    return op.NonZero(op.Or(mask, is_first & ~any_of(mask)))[0]


def descending(values: Value) -> Value:
    """The indices that sort a vector. Equal values keep their order."""
    return apply("TopK", [values.to(FLOAT), op.Shape(values)], {}, outputs=2)[1]


@dataclass(frozen=True)
class Port:
    """An input or an output of a graph. Those of a loop's body need no name."""

    name: str
    value: Value
    kind: int
    shape: Shape


def for_each(rows: Value, function: Callable[[Value], Value], shape: Shape, count: Value | None = None) -> Value:
    """A loop that stacks the floats of this shape that `function` gives for each row, or for the first `count`."""
    step, going = placeholder(), placeholder()
    result = op.Identity(function(op.Gather(rows, step)))
    inputs = [Port("", step, INT64, []), Port("", going, BOOL, [])]
    outputs = [Port("", op.Identity(going), BOOL, []), Port("", result, FLOAT, shape)]
    nodes = nodes_behind(port.value for port in outputs)
    # Constants stay outside, where onnxruntime keeps one copy of them and not two.
    inside = [node for node in nodes if node.born > step.node.born and node.constant is None]
    outside = [Value(node) for node in nodes if node.born < step.node.born or node.constant is not None]
    return op.Loop(count or op.Shape(rows)[0], True, body=_Body(inputs, outputs, inside, outside))


@dataclass(frozen=True)
class _Body:
    inputs: list[Port]
    outputs: list[Port]
    nodes: list[Node]
    outside: list[Value]  # what it reads of the graph around it


def inline(graph: onnx.GraphProto, *arguments: Value) -> list[Value]:
    """The outputs of another tool's graph, which has no subgraphs, for these inputs."""
    values = {tensor.name: as_value(numpy_helper.to_array(tensor)) for tensor in graph.initializer}
    values.update(zip((port.name for port in graph.input), arguments, strict=True))
    for node in graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        inputs = [values[name] if name else None for name in node.input]
        values.update(zip(node.output, apply(node.op_type, inputs, attributes, len(node.output)), strict=True))
    return [values[port.name] for port in graph.output]


def build(inputs: Sequence[Port], outputs: Sequence[Port]) -> onnx.ModelProto:
    outputs = [replace(port, value=op.Identity(port.value)) for port in outputs]
    nodes = nodes_behind(port.value for port in outputs)
    writer = _Writer()
    constants = writer.distinct_constants(nodes)
    opsets = [helper.make_opsetid("", OPSET)]
    graph = writer.graph(inputs, outputs, nodes)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="fas")
    for name, array in constants.items():  # last, since each of onnx's helpers copies what it is given
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.initializer.add(name=name, data_type=kind, dims=array.shape).raw_data = array.tobytes()
    return model


def nodes_behind(values: Iterable[Value]) -> list[Node]:
    """Each after those that it reads."""
    found: set[Node] = set()
    waiting = [value.node for value in values]
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            captured = node.attributes["body"].outside if "body" in node.attributes else []
            waiting += [value.node for value in (*node.inputs, *captured) if value]
    return sorted(found, key=lambda node: node.born)


def rewritten(result: Value, argument: Value, rewrite: Callable[[Node, list[Any]], list[Value]]) -> Value:
    """`result`, with each operator after `argument` replaced by what `rewrite` gives for it and its new inputs."""
    replaced: dict[Node, list[Value]] = {}

    def current(value: Value) -> Value:
        return replaced[value.node][value.index] if value.node in replaced else value

    for node in nodes_behind([result]):
        if node.operator and node.born > argument.node.born:
            replaced[node] = rewrite(node, [value and current(value) for value in node.inputs])
    return current(result)


class _Writer:
    """Names tensors in the order that it meets them, so that one graph always gives the same bytes."""

    def __init__(self) -> None:
        self.names: dict[tuple[Node, int], str] = {}

    def name(self, node: Node, index: int = 0) -> str:
        return self.names.setdefault((node, index), f"t{len(self.names)}")

    def distinct_constants(self, nodes: list[Node]) -> dict[str, np.ndarray]:
        """Gives equal constants one name, which makes a file smaller and quicker to open."""
        by_content: dict[object, str] = {}
        arrays = {}
        for node in nodes:
            if (array := node.constant) is not None:
                content = array.dtype, array.shape, hashlib.sha1(np.ascontiguousarray(array).data).digest()
                name = self.names[node, 0] = by_content.setdefault(content, f"c{len(by_content)}")
                arrays[name] = array
        return arrays

    def graph(self, inputs: Sequence[Port], outputs: Sequence[Port], nodes: list[Node]) -> onnx.GraphProto:
        for port in (*inputs, *outputs):
            if port.name:
                self.names[port.value.node, port.value.index] = port.name
        return helper.make_graph(
            [self.node(node) for node in nodes if node.operator],
            "fas",
            [self.port(port) for port in inputs],
            [self.port(port) for port in outputs],
        )

    def port(self, port: Port) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name(port.value.node, port.value.index), port.kind, port.shape)

    def node(self, node: Node) -> onnx.NodeProto:
        attributes = dict(node.attributes)
        if body := attributes.get("body"):
            attributes["body"] = self.graph(body.inputs, body.outputs, body.nodes)
        inputs = [self.name(value.node, value.index) if value else "" for value in node.inputs]
        outputs = [self.name(node, index) for index in range(node.outputs)]
        return helper.make_node(node.operator, inputs, outputs, **attributes)
