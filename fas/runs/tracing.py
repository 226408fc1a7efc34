"""A model as an ONNX graph for one input of a fixed shape.

One forward pass is watched, and each operator that touches the input is written down. All else is a constant.
That takes a second, where torch's exporter takes most of a minute; it serves models with other operators.
"""

import logging
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from fas.errors import requiring_extra
from fas.faces.graph import FLOAT, OPSET, Value, inline, op
from fas.progress import log


def traced(model: nn.Module, example: Tensor, argument: Value) -> Value:
    """What the model gives for `argument`, which has the shape of `example`."""
    try:
        with torch.no_grad(), _Recorder(example, argument) as recorder:
            result = model(example)
        return recorder.values[result]
    except (NotImplementedError, TypeError):  # an operator, or an argument of one, that is not in the table
        log.info("This model has unusual operators, so it goes through torch's exporter, which takes longer")
        return _exported_by_torch(model, example, argument)


def _exported_by_torch(model: nn.Module, example: Tensor, argument: Value) -> Value:
    with requiring_extra("onnx", "Exporting this model"):
        import onnxscript  # noqa: F401  (torch's exporter needs it)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(model, (example,), opset_version=OPSET, dynamo=True, verbose=False)
    assert program is not None
    return inline(program.model_proto.graph, argument)[0]


class _Recorder(TorchDispatchMode):
    def __init__(self, example: Tensor, argument: Value) -> None:
        super().__init__()
        self.values = {example: argument}  # tensors hash by identity

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        result = function(*arguments, **options)
        if not any(isinstance(item, Tensor) and item in self.values for item in tree_leaves((arguments, options))):
            return result
        name = function.overloadpacket.__name__
        if name.startswith("new_") or name.endswith("_like"):  # they read only a shape or a type
            return result
        if name in ("mm", "addmm") and self._is_zero(arguments[-1]):  # such as an adapter that was never tuned
            return result
        if name == "add" and not options and self._is_zero(arguments[1]) and arguments[0].shape == result.shape:
            self.values[result] = self.values[arguments[0]]
            return result
        results = [item for item in tree_leaves(result) if isinstance(item, Tensor)]
        if not results or results[0].dtype != torch.float32:
            raise NotImplementedError(name)
        arguments, options = tree_map(self._translated, (arguments, options))
        written = _written(name, arguments, options, results)
        # A norm's statistics and attention's sums are only for the backward pass, and get no value.
        self.values.update(zip(results, written, strict=False))
        return result

    def _is_zero(self, item: Any) -> bool:
        return isinstance(item, Tensor) and item not in self.values and not item.any()

    def _translated(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        return self.values[item] if item in self.values else item.detach().contiguous().numpy()


def _written(name: str, arguments: Any, options: Any, results: list[Tensor]) -> list[Value]:
    """Some operators are most simply written from the shapes that they gave."""
    shape = np.array(results[0].shape, np.int64)
    if name in ("view", "_unsafe_view", "unsqueeze", "squeeze"):
        x = arguments[0]
        return [op.Reshape(x.node.inputs[0] if x.node.operator == "Reshape" else x, shape)]
    if name == "expand":
        return [op.Expand(arguments[0], shape)]
    if name == "unbind":
        axis = arguments[1] if len(arguments) > 1 else 0
        return [op.Gather(arguments[0], index, axis=axis) for index in range(len(results))]
    if name == "transpose":
        x, first, second = arguments
        order = list(range(len(shape)))
        order[first], order[second] = order[second], order[first]
        return [op.Transpose(x, perm=order)]
    _require(name in _OPERATORS)
    return [_OPERATORS[name](*arguments, **options)]


def _floats(operand: Any) -> Any:
    return operand if isinstance(operand, Value) else np.asarray(operand, np.float32)


def _arithmetic(operator: str) -> Callable[..., Value]:
    def write(first: Any, second: Any, **options: Any) -> Value:
        _require(not options)
        return getattr(op, operator)(_floats(first), _floats(second))

    return write


def _reduction(operator: str) -> Callable[..., Value]:
    def write(x: Value, axes: list[int] | None = None, keep: bool = False, dtype: Any = None) -> Value:
        return getattr(op, operator)(x, axes or None, keepdims=int(keep))

    return write


def _require(is_usual: bool) -> None:
    if not is_usual:
        raise NotImplementedError


def _added_product(bias: Any, first: Any, second: Any, **options: Any) -> Value:
    _require(not options)
    return op.MatMul(first, second) + bias


def _slice(x: Value, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    return op.Slice(x, [start or 0], [2**31 - 1 if end is None else min(end, 2**31 - 1)], [axis], [step])


def _index(x: Value, indices: list[np.ndarray | None]) -> Value:
    *whole, last = indices
    _require(all(index is None for index in whole) and getattr(last, "dtype", None) == np.int64)
    return op.Gather(x, last, axis=len(whole))


def _layer_norm(x: Value, shape: list[int], weight: Any, bias: Any, epsilon: float) -> Value:
    weight = np.ones(shape, np.float32) if weight is None else weight
    return op.LayerNormalization(x, weight, bias, axis=-len(shape), epsilon=epsilon)


def _gelu(x: Value, approximate: str = "none") -> Value:
    _require(approximate == "none")
    return x * (op.Erf(x / math.sqrt(2)) + 1.0) * 0.5


def _convolution(x: Value, weight: Any, bias: Any, *geometry: Any) -> Value:
    strides, padding, dilations, transposed, _, groups = geometry
    _require(not transposed and len(strides) == len(padding) == len(dilations) == 2)
    return op.Conv(x, weight, bias, strides=strides, pads=[*padding, *padding], dilations=dilations, group=groups)


def _average_pool(
    x: Value, kernel: list[int], strides: Any = (), padding: Any = (0, 0), ceil: bool = False, with_padding: bool = True
) -> Value:
    _require(not ceil and len(kernel) == len(padding) == 2)
    pads = [*padding, *padding]
    return op.AveragePool(x, kernel_shape=kernel, strides=strides or kernel, pads=pads, count_include_pad=with_padding)


def _attention(
    queries: Value, keys: Value, values: Value, *unusual: Any, attn_mask: Any = None, scale: float | None = None
) -> Value:
    _require(not any(unusual))
    scaled = queries * scale if scale else queries / op.Sqrt(op.Shape(queries)[-1].to(FLOAT))
    logits = op.MatMul(scaled, op.Transpose(keys, perm=[0, 1, 3, 2]))
    return op.MatMul(op.Softmax(logits if attn_mask is None else logits + attn_mask, axis=-1), values)


def _norm(x: Value, order: float = 2, axes: list[int] | None = None, keep: bool = False) -> Value:
    _require(order == 2)
    return op.ReduceL2(x, axes, keepdims=int(keep))


# By their names in ATen, and with its arguments.
_OPERATORS: dict[str, Callable[..., Value]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_softmax": lambda x, axis, _: op.Softmax(x, axis=axis),
    "add": _arithmetic("Add"),
    "addmm": _added_product,
    "alias": lambda x: x,
    "avg_pool2d": _average_pool,
    "baddbmm": _added_product,
    "bmm": op.MatMul,
    "cat": lambda parts, axis=0: op.Concat(*parts, axis=axis),
    "clamp_min": _arithmetic("Max"),
    "clone": lambda x, memory_format=None: x,
    "convolution": _convolution,
    "detach": lambda x: x,
    "div": _arithmetic("Div"),
    "exp": op.Exp,
    "gelu": _gelu,
    "index": _index,
    "linalg_vector_norm": _norm,
    "mean": _reduction("ReduceMean"),
    "mm": op.MatMul,
    "mul": _arithmetic("Mul"),
    "native_layer_norm": _layer_norm,
    "neg": op.Neg,
    "permute": lambda x, order: op.Transpose(x, perm=[axis % len(order) for axis in order]),
    "pow": _arithmetic("Pow"),
    "relu": op.Relu,
    "select": lambda x, axis, index: op.Gather(x, index, axis=axis),
    "sigmoid": op.Sigmoid,
    "slice": _slice,
    "sqrt": op.Sqrt,
    "stack": lambda parts, axis=0: op.Concat(*(op.Unsqueeze(part, [axis]) for part in parts), axis=axis),
    "sub": _arithmetic("Sub"),
    "sum": _reduction("ReduceSum"),
}
