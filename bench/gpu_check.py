"""Builds, tests and times every GPU path on the Python that is there, with no network. `make gpu-check` runs it.

Each stage is a process with a time limit, and a failure stops no other stage. The stages run side by side, since most
of their time goes into compiling; a benchmark times only while all the others wait (`timing.alone`). With --rehearse
on a machine that has no GPU, they run in turn, each as far as a CPU can take it, at small sizes.
"""

import argparse
import fcntl
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 460
SECOND_ROUND = ("huge", "s-cptl", "adapters", "memory", "data", "overhead")  # or a card's memory would not hold all
# setup.py survives a CUDA module that does not compile, but this check must not.
BUILD = '"$0" setup.py build_ext --inplace && "$0" -c "import fas._cpu, fas._cuda"'


@dataclass(frozen=True)
class Stage:
    command: list[str]
    needs: tuple[str, ...] = ()  # packages


def stages(out: Path, rehearse: bool) -> dict[str, Stage]:
    python = sys.executable
    pytest = [python, "-m", "pytest", "-v", "-p", "no:cacheprovider", "-m", "gpu and not long"]
    spread = ["-n", "5"] if importlib.util.find_spec("xdist") and not rehearse else []
    operations = [*pytest, *spread, "tests/ops", "--ignore", "tests/ops/test_huge.py"]
    sanitized = [*pytest, "tests/ops", "-k", "test_the_papers_shape or test_golden_numbers or test_absent_parts"]
    sanitizer = [] if rehearse else ["compute-sanitizer", "--error-exitcode", "1", "--tool"]

    cpu_peers = ["openvino", "nncf", "onnxruntime"] if rehearse else []

    def sanitize(tool: str, *only: str) -> Stage:
        return Stage([*sanitizer, tool, *only, *sanitized] if sanitizer else sanitized, ("pytest", "hypothesis"))

    def bench(script: str, real: str, small: str, *needs: str) -> Stage:
        return Stage(
            [python, f"bench/{script}.py", "--out", str(out), *(small if rehearse else real).split()], ("rich", *needs)
        )

    def tests(*arguments: str) -> Stage:
        return Stage([*pytest, *arguments], ("pytest", "hypothesis", "timm", "skimage"))

    def race(script: str, real: str, *needs: str) -> Stage:
        """On random weights, since there is no network."""
        small = "--random --cases tiny:6 --no-compile --rounds 1"
        return bench(script, f"--random {real}", small, "timm", "skimage", *needs)

    return {
        "build": Stage(["sh", "-c", BUILD, python], ("pybind11", "ninja", "setuptools")),
        # A process for each backend, since one's illegal access would fail the other's tests too.
        "triton": Stage([*operations, "-k", "triton"], ("pytest", "hypothesis")),
        "cuda": Stage([*operations, "-k", "not triton"], ("pytest", "hypothesis")),
        "huge": Stage([*pytest, "tests/ops/test_huge.py"], ("pytest", "hypothesis")),
        "memcheck": sanitize("memcheck"),
        "racecheck": sanitize("racecheck", "--kernel-name", "kns=fas"),
        "models": tests("tests/nn", "tests/models", "tests/methods"),
        "training": tests("tests/training/test_gpu.py", "tests/training/test_batches.py"),
        # Its planted faults include a failed capture, which must not reach other tests.
        "fallbacks": tests("tests/training/test_first_batch.py"),
        "hist": bench(
            "hist_kernel",
            "--shapes 32x14x14x8x1 4096x14x14x8x1 --types fp32 bf16",
            "--shapes 8x14x14x8x1",
            "matplotlib",
        ),
        "style": bench("style_kernel", "--shapes 3x8x196x768 --types fp32 bf16", "--shapes 3x2x49x64", "matplotlib"),
        "mlp": bench("mlp_kernel", "", "--tokens 8 --width 64"),
        "step": race("train_step", "--cases clip:48"),
        "s-cptl": race("train_step", "--cases s-cptl:32 --no-compile", "open_clip"),
        "inference": race("inference", "--cases clip:1 clip:128", *cpu_peers),
        "adapters": race("adapter_cost", ""),
        "memory": race("footprint", "--no-compile", *cpu_peers),
        "data": bench("data_wait", "", "--models tiny", "timm", "skimage"),
        "overhead": bench("overhead", "--models base", "--models tiny", "timm", "fvcore"),
    }


def obstacle(stage: Stage) -> str | None:
    missing = [name for name in stage.needs if not importlib.util.find_spec(name)]
    missing += [] if shutil.which(stage.command[0]) else stage.command[:1]
    return f"needs {', '.join(missing)}" if missing else None


def begin(stage: Stage, log_file: Path, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    """The process inherits a shared lock on the logs' folder, and holds it until it ends or waits to time."""
    lock = os.open(log_file.parent, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_SH)
        with log_file.open("w") as log:
            return subprocess.Popen(
                stage.command,
                cwd=ROOT,
                env=environment | {"FAS_STAGE_LOCK": str(lock)},
                stdout=log,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,
            )
    finally:
        os.close(lock)


def run_together(group: dict[str, Stage], out: Path, deadline: float) -> dict[str, tuple[str, float, str]]:
    """Each stage's state, seconds and last line."""
    start, results, running = time.monotonic(), {}, {}
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2"}
    for name, stage in group.items():
        if reason := obstacle(stage) or ("out of time; run it with ONLY=" if start >= deadline else None):
            results[name] = "skipped", 0.0, reason
            continue
        # torch's allocator would hide an overrun inside one of its large blocks.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {}
        running[name] = begin(stage, out / f"{name}.log", environment | uncached)
    while running:
        time.sleep(0.2)
        for name, process in list(running.items()):
            late = process.poll() is None and time.monotonic() > deadline
            if late:
                os.killpg(process.pid, signal.SIGKILL)
            if late or process.poll() is not None:
                lines = (out / f"{name}.log").read_text(errors="replace").strip().splitlines() or [""]
                state = "FAILED" if running.pop(name).wait() else "ok"
                results[name] = (
                    state,
                    time.monotonic() - start,
                    "out of time" if late else " ".join(lines[-1].split())[:80],
                )
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", default="", help="stages, separated by commas; the build always runs")
    parser.add_argument("--rehearse", action="store_true")
    given = parser.parse_args()
    import torch

    if torch.cuda.is_available():
        card = torch.cuda.get_device_name()
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "{}.{}".format(*torch.cuda.get_device_capability()))
    elif given.rehearse:
        card = "no GPU: a rehearsal on the CPU"
        os.environ["TRITON_INTERPRET"] = "1"
    else:
        raise SystemExit("torch sees no GPU. To rehearse the stages on the CPU: make gpu-check REHEARSE=1")
    (out := given.out.resolve()).mkdir(parents=True, exist_ok=True)
    known = stages(out, given.rehearse)
    chosen = ["build", *given.only.split(",")] if given.only else list(known)
    if unknown := set(chosen) - set(known):
        raise SystemExit(f"unknown stage {', '.join(unknown)}. Choose from {', '.join(known)}")
    later = [name for name in chosen if name in SECOND_ROUND]
    rounds = [["build"], [name for name in chosen[1:] if name not in later], later]
    groups = [[name] for name in chosen] if given.rehearse else rounds

    results: dict[str, tuple[str, float, str]] = {}
    end = time.monotonic() + (10 * TOTAL_SECONDS if given.rehearse else TOTAL_SECONDS)
    for group in groups:
        results |= run_together({name: known[name] for name in group}, out, end)
    rows = [f"{name:<10} {state:<8} {seconds:4.0f} s  {remark}" for name, (state, seconds, remark) in results.items()]
    summary = "\n".join([f"{card}, torch {torch.__version__}, Python {sys.version.split()[0]}", *rows])
    (out / "summary.txt").write_text(summary + "\n")
    print(summary)
    return int(any(state == "FAILED" or "out of time" in remark for state, _, remark in results.values()))


if __name__ == "__main__":
    sys.exit(main())
