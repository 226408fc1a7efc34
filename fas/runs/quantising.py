"""Rewrites a graph's large matrix products in 8 bits.

A few channels of a ViT's tokens are far larger than the rest, and would leave those hardly any levels. So both
sides of a product are first turned by a Hadamard matrix, which spreads each channel over its neighbours and does
not change the product. Then each token and each output has a scale of its own.
"""

from typing import Any

import numpy as np
from scipy.linalg import hadamard

from fas.faces.graph import FLOAT, Node, Value, apply, op, rewritten

BLOCK = 64  # channels that are mixed
LEAST_SIDE = 64  # a narrower matrix is an adapter's or a head's: small, and sensitive
_ROTATION = (hadamard(BLOCK) / np.sqrt(BLOCK)).astype(np.float32)
_ZERO = np.uint8(128)


def quantised(result: Value, argument: Value) -> Value:
    """The same result, with the products that come after `argument` replaced."""

    def rewrite(node: Node, inputs: list[Any]) -> list[Value]:
        matrix = inputs[1].node.constant if node.operator == "MatMul" else None
        if matrix is not None and matrix.ndim == 2 and _is_worth_it(*matrix.shape):
            return [_product(inputs[0], matrix)]
        return apply(node.operator, inputs, node.attributes, node.outputs)

    return rewritten(result, argument, rewrite)


def _is_worth_it(rows: int, columns: int) -> bool:
    return rows % BLOCK == 0 and columns >= LEAST_SIDE


def _rounded(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix in bytes, and each column's scale.

    Without VNNI, x86 adds the products of two neighbouring rows in 16 bits, and clips the sum. A token's level
    reaches 255, so the two weights must add up to at most 128.
    """
    pairs = matrix[::2] + matrix[1::2]
    largest = np.maximum(np.abs(matrix).max(0), np.abs(pairs).max(0))
    scales = np.maximum(largest, 1e-12) / 127
    return np.rint(matrix / scales).astype(np.int8), scales


def _product(tokens: Value, matrix: np.ndarray) -> Value:
    turned_matrix = (_ROTATION @ matrix.reshape(-1, BLOCK, matrix.shape[1])).reshape(matrix.shape)
    weights, column_scales = _rounded(turned_matrix)

    turned = op.Reshape(op.MatMul(op.Reshape(tokens, [-1, BLOCK]), _ROTATION), op.Shape(tokens))
    scales = op.Max(op.ReduceMax(op.Abs(turned), [-1]), 1e-12) / 127.0
    levels = op.QuantizeLinear(turned / scales, 1.0, _ZERO)
    # One scale after the other: onnxruntime would fuse a product of the two, and then scale the bias as well.
    return op.MatMulInteger(levels, weights, _ZERO).to(FLOAT) * column_scales * scales
