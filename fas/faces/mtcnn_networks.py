"""MTCNN's three networks (Zhang et al., 2016) as graphs, on the weights that come with facenet-pytorch.

Each takes [N, 3, H, W] pixels from -1 to 1, and gives how to move a box's edges and the logit that it holds a face.
"""

import collections
import functools
import importlib.metadata
import pickle
from typing import Any

import numpy as np

from fas.faces.graph import Value, op

WINDOW, STRIDE = 12, 2  # of the first network

Weights = dict[str, np.ndarray]


def proposal_network(pixels: Value) -> tuple[Value, Value]:
    """For each window of one picture: shifts [4, rows, columns], and logits [rows, columns]."""
    weights = _weights("pnet")
    x = _pooled(_convolved(pixels, weights, 1), 2)
    x = _convolved(_convolved(x, weights, 2), weights, 3)
    kernel, bias = _head(weights, "conv4")
    outputs = op.Conv(x, kernel, bias)[0]
    return outputs[:4], outputs[4]


def refining_network(patches: Value) -> tuple[Value, Value]:
    """For patches of 24 pixels: shifts [N, 4], and logits [N]."""
    weights = _weights("rnet")
    x = _pooled(_convolved(patches, weights, 1), 3)
    x = _pooled(_convolved(x, weights, 2), 3)
    return _dense_layers(_convolved(x, weights, 3), weights, 4)


def output_network(patches: Value) -> tuple[Value, Value]:
    """For patches of 48 pixels: shifts [N, 4], and logits [N]."""
    weights = _weights("onet")
    x = _pooled(_convolved(patches, weights, 1), 3)
    x = _pooled(_convolved(x, weights, 2), 3)
    x = _pooled(_convolved(x, weights, 3), 2)
    return _dense_layers(_convolved(x, weights, 4), weights, 5)


def _convolved(x: Value, weights: Weights, layer: int) -> Value:
    x = op.Conv(x, weights[f"conv{layer}.weight"], weights[f"conv{layer}.bias"])
    slopes = weights[f"prelu{layer}.weight"][:, None, None]
    return op.Relu(x) * (1 - slopes) + x * slopes  # PRelu, which onnxruntime runs several times slower


def _pooled(x: Value, side: int) -> Value:
    return op.MaxPool(x, kernel_shape=[side, side], strides=[2, 2], ceil_mode=1)


def _dense_layers(x: Value, weights: Weights, layer: int) -> tuple[Value, Value]:
    x = op.Flatten(op.Transpose(x, perm=[0, 3, 2, 1]))
    x = op.Gemm(x, weights[f"dense{layer}.weight"], weights[f"dense{layer}.bias"], transB=1)
    x = op.PRelu(x, weights[f"prelu{layer}.weight"])
    outputs = op.Gemm(x, *_head(weights, f"dense{layer + 1}"), transB=1)
    return outputs[:, :4], outputs[:, 4]


def _head(weights: Weights, name: str) -> list[np.ndarray]:
    """One layer's weight and bias for the four shifts and the logit. The stored layer has a logit for each class."""
    joined = []
    for part in ("weight", "bias"):
        classes = weights[f"{name}_1.{part}"]
        joined.append(np.concatenate([weights[f"{name}_2.{part}"], classes[1:] - classes[:1]]))
    return joined


class _Layouts(pickle.Unpickler):
    """Reads where each tensor of a state dict lies, and runs none of the code that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        return collections.OrderedDict if name == "OrderedDict" else lambda *arguments: arguments[:4]

    def persistent_load(self, description: Any) -> str:
        return description[2]  # the storage's key


@functools.cache
def _weights(network: str) -> Weights:
    """Reads torch's early file format without torch: five pickles, and then each storage after its length."""
    path = importlib.metadata.distribution("facenet-pytorch").locate_file(f"facenet_pytorch/data/{network}.pt")
    with open(str(path), "rb") as file:  # noqa: PTH123
        *_, layouts, keys = (_Layouts(file).load() for _ in range(5))
        storages = {key: np.frombuffer(file.read(4 * int.from_bytes(file.read(8), "little")), "<f4") for key in keys}
    return {
        name: np.lib.stride_tricks.as_strided(storages[key][offset:], shape, [4 * step for step in steps]).copy()
        for name, (key, offset, shape, steps) in layouts.items()
    }
