"""Rewrites a graph's large matrix products in 8 bits.

A few channels of a ViT's tokens are far larger than the rest, and would leave those hardly any levels. So both
sides of a product are first turned by a Hadamard matrix, which spreads each channel over its neighbours and does
not change the product. Then each token and each output has a scale of its own.
"""

import numpy as np
from scipy.linalg import hadamard

from fas.faces.graph import FLOAT, Node, Value, apply, nodes_behind, op

BLOCK = 64  # channels that are mixed
LEAST_SIDE = 64  # a narrower matrix is an adapter's or a head's: small, and sensitive
_ROTATION = (hadamard(BLOCK) / np.sqrt(BLOCK)).astype(np.float32)
_ZERO = np.uint8(128)


def quantised(result: Value, argument: Value) -> Value:
    """The same result, with the products that come after `argument` replaced."""
    replaced: dict[Node, list[Value]] = {}

    def current(value: Value) -> Value:
        return replaced[value.node][value.index] if value.node in replaced else value

    for node in nodes_behind([result]):
        if node.born <= argument.node.born or not node.operator:
            continue
        inputs = [value and current(value) for value in node.inputs]
        matrix = inputs[1].node.constant if node.operator == "MatMul" and inputs[1] else None
        if inputs[0] and matrix is not None and matrix.ndim == 2 and _is_worth_it(*matrix.shape):
            replaced[node] = [_product(inputs[0], matrix)]
        else:
            replaced[node] = apply(node.operator, inputs, node.attributes, node.outputs)
    return current(result)


def _is_worth_it(rows: int, columns: int) -> bool:
    return rows % BLOCK == 0 and columns >= LEAST_SIDE


def _product(tokens: Value, matrix: np.ndarray) -> Value:
    turned_matrix = (_ROTATION @ matrix.reshape(-1, BLOCK, matrix.shape[1])).reshape(matrix.shape)
    column_scales = np.maximum(np.abs(turned_matrix).max(0), 1e-12) / 127
    weights = np.rint(turned_matrix / column_scales).astype(np.int8)

    turned = op.Reshape(op.MatMul(op.Reshape(tokens, [-1, BLOCK]), _ROTATION), op.Shape(tokens))
    scales = op.Max(op.ReduceMax(op.Abs(turned), [-1]), 1e-12) / 127.0
    levels = op.QuantizeLinear(turned / scales, 1.0, _ZERO)
    return op.MatMulInteger(levels, weights, _ZERO).to(FLOAT) * column_scales * scales
