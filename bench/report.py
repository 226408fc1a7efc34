"""What every benchmark takes and gives: common options, then a table, a CSV and a plot named by hardware."""

import argparse
import csv
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

Row = dict[str, Any]


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, help="folder for the results (default: bench/results/HARDWARE)")
    return parser


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    names = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return f"{names[0]} {torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()} threads"


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


def publish(name: str, rows: list[Row], arguments: argparse.Namespace) -> Path:
    """Prints the rows and writes them as CSV. Returns the path to give a plot."""
    machine = hardware(arguments.device)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(*columns, title=f"{name} on {machine}, torch {torch.__version__}", box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(_text(row.get(column)) for column in columns))
    Console(width=None if os.isatty(1) else 220).print(table)

    folder = arguments.out or Path(__file__).parent / "results" / re.sub(r"\W+", "-", machine.lower())
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{name}.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*columns, "torch"])
        writer.writerows([*(_text(row.get(column)) for column in columns), torch.__version__] for row in rows)
    return folder / f"{name}.png"


def plot_speedups(path: Path, title: str, speedups: dict[str, dict[str, float]]) -> None:
    """Bars for series -> case -> speed-up. A bar short of the line at 1 is a loss."""
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys(case for series in speedups.values() for case in series))
    figure = Figure(figsize=(8, 1.2 + 0.17 * len(cases) * (len(speedups) + 0.6)), layout="constrained")
    axes, thickness = figure.subplots(), 0.8 / len(speedups)
    for i, (label, series) in enumerate(speedups.items()):
        places = [cases.index(case) - 0.4 + (i + 0.5) * thickness for case in series]
        axes.bar_label(axes.barh(places, list(series.values()), thickness, label=label), fmt=" %.1fx", fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(cases)), cases)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel("speed-up over the fastest form in PyTorch, eager or compiled")
    figure.suptitle(title)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
