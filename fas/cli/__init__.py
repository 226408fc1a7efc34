"""The `fas` command: argument handling and printing only. A command's module loads when it is named."""

import importlib
import os
import signal
import sys

import fas
from fas.errors import FasError, require_choice

COMMANDS = {
    "demo": ("setup", "Train and evaluate on simulated data, with no data set"),
    "doctor": ("setup", "List the kernel backends, and compare each with the reference"),
    "prepare": ("data", "Crop the faces of a manifest, a folder or an official download"),
    "check": ("data", "Count a manifest's contents, and find what is wrong with it"),
    "train": ("training", "Train a model, or resume its run"),
    "protocol": ("training", "Run a benchmark's folds and seeds, and write its tables"),
    "adapt": ("training", "Tune a run to a new camera from a few samples"),
    "evaluate": ("results", "Score a manifest with a run, and print the metrics"),
    "metrics": ("scores", "Print the metrics of a score file"),
    "calibrate": ("results", "Set the threshold on your own camera"),
    "report": ("scores", "Write a run's HTML report"),
    "compare": ("scores", "Compare runs or protocols, in a table and a page"),
    "predict": ("deployment", "Give verdicts on images, folders, videos or a camera"),
    "export": ("deployment", "Write a run as one ONNX file"),
}


def _usage() -> str:
    commands = "\n".join(f"  {name:<11}{summary}" for name, (_, summary) in COMMANDS.items())
    about = "Face anti-spoofing on fused kernels. `fas COMMAND --help` lists a command's options."
    return f"usage: fas COMMAND [options]\n\n{about}\n\n{commands}"


def main(arguments: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(fas.__version__ if name == "--version" else _usage())
        return 0
    try:
        require_choice("command", name, COMMANDS)
        from fas.cli.parsing import run

        return run(name, getattr(importlib.import_module(f"fas.cli.{COMMANDS[name][0]}"), name), rest) or 0
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (FasError, OSError) as error:
        print(f"fas: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print(f"fas: {str(stop) or 'Interrupted'}", file=sys.stderr)
        return 128 + getattr(stop, "number", signal.SIGINT)
