"""Compiles csrc/cuda for the CPU, against the headers in this folder."""

import functools
import importlib.util
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from fas.ops.native import DTYPE_CODES

SHIM = Path(__file__).parent
CSRC = SHIM.parents[1] / "csrc"


def compile_for_host(source, output, *flags, csrc=CSRC):
    command = ["c++", "-std=c++17", "-pthread", "-fno-strict-aliasing", f"-I{SHIM}", f"-I{csrc}", *flags]
    subprocess.run([*command, "-x", "c++", source, "-o", output], check=True)
    return output


@functools.cache
def shim_module():
    import pybind11

    includes = f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O1", "-shared", "-fPIC", "-fvisibility=hidden", *includes
        library = compile_for_host(CSRC / "cuda/module.cu", Path(folder, "_cuda.so"), *flags)
        spec = importlib.util.spec_from_file_location("shim._cuda", library)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def launch_on_host(kernel, device, fields):
    """Stands in for `fas.ops.native.cuda`."""
    getattr(shim_module(), kernel)(0, fields | {"dtype": DTYPE_CODES[fields["dtype"]]})
