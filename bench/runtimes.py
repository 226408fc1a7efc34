"""OpenVINO and onnxruntime, as a careful user sets them up. Nothing here imports torch."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from fas.threads import cpu_count

os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "ORT_DISABLE_TELEMETRY": "1"}

Network = Callable[[np.ndarray], np.ndarray]


def under_openvino(file: Path, shape: Sequence[int]) -> Network:
    """For one shape, one request at a time. What is not in 8 bits runs in bf16 where the processor has it."""
    import openvino

    core = openvino.Core()
    model = core.read_model(file)
    model.reshape(list(shape))
    request = core.compile_model(model, "CPU", {"PERFORMANCE_HINT": "LATENCY"}).create_infer_request()
    return lambda images: request.infer(images, share_inputs=True)[0]


def under_onnxruntime(file: Path) -> Network:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cpu_count()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # they spin during a call, and not after
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda images: session.run(None, {name: images})[0]


def quantise_for_openvino(file: Path, target: Path, images: np.ndarray) -> None:
    """NNCF's recipe for transformers, calibrated on the images."""
    import nncf
    import openvino

    samples = nncf.Dataset([image[None] for image in images])
    model = openvino.Core().read_model(file)
    quantised = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(images))
    openvino.save_model(quantised, target, compress_to_fp16=False)


def quantise_for_onnxruntime(file: Path, target: Path) -> None:
    """Dynamic quantisation, which its makers advise for transformers, of the backbone's wide matrices."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(file)
    wide = {matrix.name for matrix in model.graph.initializer if len(matrix.dims) == 2 and min(matrix.dims) >= 64}
    products = [node for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in wide]
    for node in products:
        node.name = node.output[0]
    quantize_dynamic(model, target, nodes_to_quantize=[node.name for node in products], per_channel=True)
