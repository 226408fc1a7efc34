"""Compiles the kernels with ninja. Everything else about the package is in pyproject.toml.

The modules include no torch header, so they build in isolation and load under any torch version.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pybind11
from ninja import BIN_DIR, ninja_syntax
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path(__file__).resolve().parent / "csrc"
CXX = os.environ.get("CXX", "c++")
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))
CXX_FLAGS = "-std=c++17 -fPIC -fvisibility=hidden"
PYTHON_INCLUDES = shlex.join(["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")])

# csrc/cpu/module.cpp picks among these at run time, so a wheel does not depend on its builder's CPU.
AVX512 = "-mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl"
INSTRUCTION_SETS = {"baseline": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": "-mavx2 -mfma", "avx512": AVX512, "avx512_bf16": f"{AVX512} -mavx512bf16 -mavx512vnni"}

Compilations = dict[str, tuple[Path, str]]  # object file -> source and compiler command


def assembles_avx_vnni() -> bool:
    """binutils does from 2.36 on."""
    command = [*shlex.split(CXX), "-c", "-x", "assembler", "-", "-o", os.devnull]
    return not subprocess.run(command, input=b"{vex} vpdpbusd %ymm0, %ymm1, %ymm2\n", capture_output=True).returncode


def cpu_module() -> tuple[Compilations, str]:
    module = SOURCES / "cpu/module.cpp"
    compiler = f"{CXX} {CXX_FLAGS} -DFAS_AVX_VNNI" if assembles_avx_vnni() else f"{CXX} {CXX_FLAGS}"
    objects = {"module.o": (module, f"{compiler} -O2 {PYTHON_INCLUDES}")}
    for name, flags in INSTRUCTION_SETS.items():
        command = f"{compiler} -O3 -fopenmp -ffp-contract=fast -fno-math-errno {flags} -DFAS_ISA={name}"
        for source in sorted(set(SOURCES.glob("cpu/*.cpp")) - {module}):
            objects[f"{source.stem}.{name}.o"] = (source, command)
    return objects, f"{CXX} -fopenmp"


def default_architectures() -> str:
    """Turing to Blackwell, as far as this nvcc knows them, and PTX for what comes later."""
    known = subprocess.run([str(NVCC), "--list-gpu-code"], capture_output=True, text=True).stdout.split()
    newer = [name for name in ("10.0", "12.0") if f"sm_{name.replace('.', '')}" in known]
    return " ".join(["7.5", "8.0", "8.6", "8.9", "9.0", *newer]) + "+PTX"


def cuda_architectures() -> str:
    """nvcc's flags for TORCH_CUDA_ARCH_LIST, such as "8.0;9.0+PTX"."""
    flags = []
    for entry in (os.environ.get("TORCH_CUDA_ARCH_LIST") or default_architectures()).replace(";", " ").split():
        number = entry.removesuffix("+PTX").replace(".", "")
        if not re.fullmatch(r"\d+[af]?", number):
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST takes numbers such as 8.0 or 9.0+PTX, not {entry!r}")
        flags.append(f"-gencode arch=compute_{number},code=sm_{number}")
        if entry.endswith("+PTX"):
            flags.append(f"-gencode arch=compute_{number},code=compute_{number}")
    return " ".join(flags)


def cuda_module() -> tuple[Compilations, str]:
    nvcc = shlex.quote(str(NVCC))
    flags = f"-std=c++17 -O3 --threads 0 -Xcompiler -fPIC,-fvisibility=hidden {cuda_architectures()}"
    # nvcc links too: it knows where its static runtime lies, even when it is called through a wrapper.
    link = f"{nvcc} --cudart static -Xlinker --exclude-libs=ALL"
    return {"module.o": (SOURCES / "cuda/module.cu", f"{nvcc} {flags} {PYTHON_INCLUDES}")}, link


MODULES = {"fas._cpu": cpu_module} | ({"fas._cuda": cuda_module} if NVCC else {})


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        objects, linker = MODULES[ext.name]()
        # Not build_temp, which pip discards: `make setup` would compile everything a second time.
        folder = SOURCES.parent / "build" / sysconfig.get_config_var("SOABI") / ext.name
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w") as file:
            ninja = ninja_syntax.Writer(file, width=10_000)
            ninja.rule("compile", "$compiler -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
            ninja.rule("link", f"{linker} -shared $in -o $out")
            for name, (source, command) in objects.items():
                ninja.build(name, "compile", str(source), variables={"compiler": command})
            ninja.build("module.so", "link", list(objects))
        if subprocess.run([shutil.which("ninja") or Path(BIN_DIR, "ninja"), "-C", folder]).returncode:
            raise CompileError(f"{ext.name} did not compile")  # which only an optional module survives
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a running process may have it mapped
        shutil.copy(folder / "module.so", target)


setup(
    ext_modules=[Extension(name, sources=[], optional=name != "fas._cpu") for name in MODULES],
    cmdclass={"build_ext": NinjaBuild},
)
