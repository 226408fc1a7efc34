"""fas demo and fas doctor."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import fas
from fas.cli.printing import print_table
from fas.cli.training import print_target
from fas.settings.model import Kernels

if TYPE_CHECKING:
    import torch

SIMULATED = (
    "The demo's data is simulated from two photographs. It shows that the pipeline works. "
    "Its model protects nothing, and its figures say nothing about real attacks."
)
# The default recipe, on a backbone that is a small download. The simulated frames are ready crops.
DEMO: dict[str, Any] = {"backbone": "vit_tiny_patch16_224", "view": "face", "target": "webcam"}


def demo(
    out: Path = Path("fas-demo"), steps: int | None = None, kernels: Kernels = "auto", weights: str | None = None
) -> None:
    """Runs the default recipe with ViT-Tiny on three simulated cameras, and reports on a fourth.

    Args:
        out: Folder for the data, the run and the report.
        steps: Of training the adapters. By default they follow the data, as in `fas train`.
        kernels: The backend of the fused operations.
        weights: A local file of ViT-Tiny's weights, instead of a download.
    """
    from fas.data.simulate import write_simulated_data
    from fas.report.page import write_report

    print(SIMULATED, flush=True)
    crops = fas.prepare(write_simulated_data(out / "frames"), out / "data", cropped=True)
    run = fas.train(crops, out / "run", steps=steps, kernels=kernels, weights=weights, **DEMO)
    print_target(run)
    write_report(out / "run", out / "report.html", faces=True, weights=weights, notice=SIMULATED)
    print(f"\nThe report is {out / 'report.html'}\n{SIMULATED}")


def doctor() -> int:
    """Lists the kernel backends, and compares each one that can run with the float64 reference."""
    import torch

    from fas.models.precision import compute_dtype, has_int8
    from fas.ops.backends import select
    from fas.runs import cards

    print(f"fas {fas.__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    cpu = torch.device("cpu")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    pairs = [("cpp", cpu)] + [(backend, device) for device in gpus or [cpu] for backend in ("triton", "cuda")]
    rows = [("backend", "device", "state")]
    failed = False
    for backend, device in pairs:
        state, is_fault = _examine(backend, device)
        rows.append((backend, str(device), state))
        failed |= is_fault
    print_table(rows)
    for device in (cpu, *gpus):
        if device.type == "cuda" and cards.obstacle(device.index):
            print(f"auto does not use {device}")
            continue
        dtype = compute_dtype("auto", device)
        if device.type == "cuda":
            remark = torch.cuda.get_device_name(device)
        else:
            remark = "int8 is available" if has_int8() else "int8 is not available"
        kernels = select("auto", device, dtype)
        print(f"On {device}, auto means {kernels} kernels in {str(dtype).removeprefix('torch.')} ({remark})")
    return int(failed)


def _examine(backend: str, device: "torch.device") -> tuple[str, bool]:
    """Its state, and whether that is a fault. Only the CPU's kernels must be there."""
    import torch

    from fas.ops import native
    from fas.ops.backends import check, obstacle, unsupported
    from fas.runs import cards

    if reason := obstacle(backend, device):
        return f"unavailable: {reason}", backend == "cpp"
    on_gpu = device.type == "cuda"
    if on_gpu and (reason := cards.obstacle(device.index) or unsupported(backend, device)):
        return f"unsupported: {reason}", False
    result = check(backend, device)
    if not result.ran and on_gpu and torch.version.hip:
        return f"unsupported on this ROCm: {result.fault}", False
    if result.fault:
        return f"{'WRONG' if result.ran else 'FAILS TO RUN'}: {result.fault}", True
    state = f"agrees with the reference to {result.error:.1e}"
    if backend == "cpp":
        state += f", using {native.cpu_module().__name__.rpartition('.')[2]}"
    return state, False
