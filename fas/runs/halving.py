"""Stores a graph's large weights in 16 bits where that changes none of them, as with CLIP's, which were made so."""

from typing import Any

import numpy as np

from fas.faces.graph import FLOAT, Node, Value, apply, as_value, rewritten

LEAST_SIZE = 2**16


def halved(result: Value, argument: Value) -> Value:
    def rewrite(node: Node, inputs: list[Any]) -> list[Value]:
        return apply(node.operator, [value and _stored(value) for value in inputs], node.attributes, node.outputs)

    return rewritten(result, argument, rewrite)


def _stored(value: Value) -> Value:
    weights = value.node.constant
    if weights is None or weights.dtype != np.float32 or weights.size < LEAST_SIZE:
        return value
    with np.errstate(over="ignore"):
        short = weights.astype(np.float16)
    return as_value(short).to(FLOAT) if np.array_equal(short, weights) else value
