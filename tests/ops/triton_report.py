"""Compiles every Triton launch that the operations make, with no GPU, and prints what each became as JSON.

Run it as a module, outside the interpreter: python -m tests.ops.triton_report sm_90
"""

import argparse
import importlib
import json
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import KernelInterface

from fas.ops import backends, cdc_histogram, style_loss
from tests.ops.cases import call_junction, call_layers, junction_inputs
from tests.ops.support import DTYPES, evaluate, histogram_inputs

POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.bool: "*i1"}

# The forms that `dot` in triton_kernels/common.py stays clear of. Only tf32 products are ever chained.
SUSPECT_FORMS = {
    "operand in registers": r"wgmma\.mma_async\S* \{[^}]*\}, \{",
    "asynchronous tf32": r"(wgmma\.mma_async|tcgen05\.mma)\S*tf32",
}


@triton.jit
def unguarded(x):
    """A product that does not stay clear of them, to show that they are recognised."""
    left = tl.load(x + tl.arange(0, 128)[:, None] * 16 + tl.arange(0, 16)[None, :])
    right = tl.load(x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :])
    tl.store(x, tl.sum(tl.dot(left, right, input_precision="tf32x3")))


def usual_calls(dtype):
    """(the function, its inputs) at the shapes of ViT-B, which the kernels are tuned for."""
    yield cdc_histogram, histogram_inputs(2, 14, 14, 8, 1, dtype)
    yield style_loss, [torch.randn(3, 2, 196, 768).to(dtype)]
    yield call_junction, junction_inputs(2, dtype, 197, 1, 768)
    # The exact GELU takes more registers than the quick one.
    yield partial(call_layers, hidden=3072, quick=dtype is torch.float16), [torch.randn(2, 768).to(dtype)]


def rarer_calls():
    """(whether the shape is a tuned one, the function, its inputs)"""
    first = partial(call_junction, without=("branch", "hidden", "up", "mask"))
    yield True, first, junction_inputs(1, torch.float16, 197, 1, 192)
    yield True, partial(call_junction, without=("down", "scale")), junction_inputs(1, torch.float16, 1, 1, 1024)
    yield False, call_junction, junction_inputs(1, torch.float32, 5, 0, 100, 64, 64)
    yield True, style_loss, [torch.randn(2, 2, 196, 8)]
    yield False, cdc_histogram, histogram_inputs(1, 1, 1, 64, 16)
    yield False, cdc_histogram, histogram_inputs(1, 3, 3, 3, 3, torch.bfloat16)
    yield False, style_loss, [torch.randn(5, 1, 1, 37)]


def compile_launch(kernel, arguments, target):
    """Specialises as Triton's launcher does: on aligned pointers, and on integers that are 1 or 16 n."""
    options = {name: value for name, value in arguments.items() if name not in kernel.arg_names}
    assert set(options) <= set(vars(make_backend(target).parse_options({}))), "the launcher refuses other options"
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
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target=target, options=options)


def on_nvidia(compiled):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = compiled.asm["ptx"]
    suspect = [name for name, form in SUSPECT_FORMS.items() if re.search(form, ptx)]
    return {
        "registers": registers,
        "spilled": stack,
        "tensor_cores": bool(re.search(r"mma[._]", ptx)),
        "suspect": suspect,
    }


def on_amd(compiled):
    code = compiled.asm["amdgcn"]
    registers, stack = (int(re.search(rf"\.{key}: +(\d+)", code)[1]) for key in ("vgpr_count", "vgpr_spill_count"))
    return {"registers": registers, "spilled": stack, "tensor_cores": "v_mfma" in code, "suspect": []}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", help="such as sm_90, or AMD's gfx942")
    parser.add_argument("--types", nargs="+", choices=["float32", "bfloat16", "float16"], help="only ViT-B, in these")
    given = parser.parse_args()
    if given.architecture.startswith("sm_"):
        target, describe = GPUTarget("cuda", int(given.architecture.removeprefix("sm_")), 32), on_nvidia
        importlib.import_module("fas.triton_kernels.common").capability = lambda _: divmod(target.arch, 10)
        control = compile_launch(unguarded, {"x": torch.empty(1)}, target)
        print(json.dumps({"kernel": "unguarded"} | describe(control)))
    else:
        target, describe = GPUTarget("hip", given.architecture, 64), on_amd
        torch.version.hip = "7.0"  # which the kernels read as they are imported
    types = [getattr(torch, name) for name in given.types] if given.types else DTYPES
    calls = [(True, *call) for dtype in types for call in usual_calls(dtype)]
    in_every_model = (True, cdc_histogram, histogram_inputs(2, 14, 14, 8, 1, torch.float32))
    calls += [in_every_model] if given.types else rarer_calls()

    launches = []
    KernelInterface.__getitem__ = lambda kernel, grid: lambda **arguments: launches.append((kernel, arguments))
    backends.obstacle = lambda *_: None
    for tuned, function, inputs in calls:
        evaluate(partial(function, kernels="triton"), inputs)
        while launches:
            kernel, arguments = launches.pop(0)
            compiled = compile_launch(kernel, arguments, target)
            about = {"triton": triton.__version__, "kernel": kernel.__name__, "tuned": tuned}
            about |= {"input": f"{inputs[0].dtype} {list(inputs[0].shape)}", "shared": compiled.metadata.shared}
            print(json.dumps(about | describe(compiled)))


if __name__ == "__main__":
    main()
