"""Compiles every Triton launch that the operations make, with no GPU, and prints its resources as JSON.

Run it as a module, outside the interpreter: python -m tests.ops.triton_report 80
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fas.ops import backends, cdc_histogram, style_loss
from fas.triton_kernels import common
from tests.ops.cases import call_junction, junction_inputs
from tests.ops.support import DTYPES, evaluate, histogram_inputs

POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.bool: "*i1"}


def calls():
    """(whether the shape is a tuned one, the function, its inputs)"""
    for dtype in DTYPES:
        yield True, cdc_histogram, histogram_inputs(2, 14, 14, 8, 1, dtype)
        yield True, style_loss, [torch.randn(3, 2, 196, 768).to(dtype)]
        yield True, call_junction, junction_inputs(2, dtype, 197, 1, 768)
    yield (
        True,
        partial(call_junction, without=("branch", "hidden", "up", "mask")),
        junction_inputs(1, dtype, 197, 1, 192),
    )
    yield True, partial(call_junction, without=("down", "scale")), junction_inputs(1, dtype, 1, 1, 1024)
    yield False, call_junction, junction_inputs(1, torch.float32, 5, 0, 100, 64, 64)
    yield True, style_loss, [torch.randn(2, 2, 196, 8)]
    yield False, cdc_histogram, histogram_inputs(1, 1, 1, 64, 16)
    yield False, cdc_histogram, histogram_inputs(1, 3, 3, 3, 3, torch.bfloat16)
    yield False, style_loss, [torch.randn(5, 1, 1, 37)]


def compile_launch(kernel, arguments, capability):
    """Specialises as Triton's launcher does: on aligned pointers, and on integers that are 1 or 16 n."""
    options = {name: arguments.pop(name) for name in ("num_warps", "num_stages") if name in arguments}
    assert set(arguments) == set(kernel.arg_names)
    constants = {}
    signature, attributes = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for parameter in kernel.params:
        value = arguments[parameter.name]
        plain = isinstance(value, int) and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (plain and value == 1):
            constants[parameter.name] = value
            continue
        signature[parameter.name] = (
            POINTERS[value.dtype] if torch.is_tensor(value) else {int: "i32", float: "fp32"}[type(value)]
        )
        if torch.is_tensor(value) or (plain and value % 16 == 0):
            attributes[(parameter.num,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(
        source, target=GPUTarget("cuda", capability, 32), options=options | {"maxnreg": common.MAX_REGISTERS}
    )
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    tensor_cores = "mma" in compiled.asm["ptx"]
    return {"registers": registers, "spilled": stack, "shared": compiled.metadata.shared, "tensor_cores": tensor_cores}


def main(capability):
    launches = []
    common.launch = lambda kernel, grid, **arguments: launches.append((kernel, arguments))
    backends.obstacle = lambda *_: None
    for tuned, function, inputs in calls():
        evaluate(lambda *values, function=function: function(*values, kernels="triton"), inputs)
        while launches:
            kernel, arguments = launches.pop(0)
            about = {"triton": triton.__version__, "kernel": kernel.__name__, "tuned": tuned}
            about["input"] = f"{inputs[0].dtype} {list(inputs[0].shape)}"
            print(json.dumps(about | compile_launch(kernel, arguments, capability)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
