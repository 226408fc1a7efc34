"""What a model's first batch on a GPU settles: which kernels are right there, and whether a replay is."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from fas.errors import FasError
from fas.models.base import Model
from fas.nn.stock import runs_only_library_code
from fas.ops.backends import REFERENCE, pass_over, require_alive, select
from fas.ops.selfcheck import describe
from fas.runs import cards, graphs
from fas.runs.graphs import Function, Graph
from fas.runs.trial import Trial, stirred

_without_graphs: set[torch.device] = set()


def backend_of(model: Model) -> str:
    """Under `auto` it changes when another check fails, and the next backend then needs checks of its own."""
    return select(model.encoder.kernels, model.device, model.encoder.dtype)


def trusts_graphs(device: torch.device) -> bool:
    """Until one fails. Earlier ones must then go too: a failed capture replaces the generator that they draw from."""
    return device not in _without_graphs


def check_and_capture(model: Model, function: Function, inputs: Sequence[Tensor], capture: bool = True) -> Graph | None:
    """Checks `function`, which runs `model`, on these inputs. Returns its graph, if there can be one that is right.

    The weights and the random state are left as they were.
    """
    device = model.device
    # A user's module or hook may count steps or branch in Python, and a replay would leave that out unnoticed.
    capture = capture and graphs.are_switched_on() and trusts_graphs(device)
    capture = capture and runs_only_library_code(list(model.modules()))
    with cards.exclusive, cards.exact_convolutions(device, model.encoder.dtype), stirred(model):
        trial = Trial(model, function, inputs)
        _settle_kernels(trial)
        return _checked_graph(trial) if capture else None


def _settle_kernels(trial: Trial) -> None:
    encoder, device = trial.model.encoder, trial.model.device
    while (backend := backend_of(trial.model)) != REFERENCE:
        fault = _fault_of_kernels(trial)
        if not fault:
            return
        if encoder.kernels != "auto":
            require_alive(device, f"the {backend} kernels ({fault})", "--kernels reference")
            raise FasError(f"the {backend} kernels fail on {device}: {fault}. With --kernels auto, others would run")
        pass_over(backend, device, fault)


def _fault_of_kernels(trial: Trial) -> str | None:
    try:
        found = trial.run(trial.function)
    except torch.OutOfMemoryError:  # no fault of theirs
        raise
    except Exception as error:  # a driver or compiler can fail in any way
        return describe(error)
    difference = trial.difference(found, trial.expected)
    return difference and f"against the reference on the first batch, {difference}"


def _checked_graph(trial: Trial) -> Graph | None:
    device = trial.model.device
    eager = trial.run(trial.function)  # now, as there may be no room for it beside the graph
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            graph = Graph(trial.function, [torch.zeros_like(value) for value in trial.inputs])
        trial.run(graph)  # a second replay also shows what the first left behind
        difference = trial.difference(trial.run(graph), eager)
        if not difference:
            return graph
        fault = f"against an eager pass, {difference}"
    except Exception as error:
        fault = describe(error)
    require_alive(device, f"a CUDA graph ({fault})", f"{graphs.SWITCH}=0")
    _without_graphs.add(device)
    warnings.warn(f"fas is going on without CUDA graphs on {device}: {fault}", stacklevel=1)
    return None
