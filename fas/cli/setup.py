"""fas demo and fas doctor."""

from pathlib import Path
from typing import Any

import fas
from fas.cli.printing import print_table
from fas.cli.training import print_target
from fas.settings.model import Kernels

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
    from fas.ops import native
    from fas.ops.backends import check, obstacle, select

    print(f"fas {fas.__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    cpu, failed = torch.device("cpu"), False
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    rows = [("backend", "device", "state")]
    for backend, device in [("cpp", cpu), *((name, device) for device in gpus or [cpu] for name in ("triton", "cuda"))]:
        if reason := obstacle(backend, device):
            state, failed = f"unavailable: {reason}", failed or backend == "cpp"
        elif (result := check(backend, device)).fault:
            state, failed = f"WRONG: {result.fault}", True
        else:
            state = f"agrees with the reference to {result.error:.1e}"
            state += f", using {native.cpu_module().__name__.rpartition('.')[2]}" if backend == "cpp" else ""
        rows.append((backend, str(device), state))
    print_table(rows)
    for device in (cpu, *gpus):
        dtype = compute_dtype("auto", device)
        name = (
            torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"int8 {'is' if has_int8() else 'is not'} available"
        )
        print(
            f"On {device}, auto means {select('auto', device, dtype)} kernels "
            f"in {str(dtype).removeprefix('torch.')} ({name})"
        )
    return int(failed)
