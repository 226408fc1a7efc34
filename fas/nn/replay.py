"""Inference on a CPU replays a model's pass from a recording, which saves the Python around a hundred kernels.

Only a pass that runs none of a user's code is recorded, and it is replayed only while its snapshot holds.
"""

import collections
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from fas.nn.snapshot import UNWATCHED, Snapshot
from fas.nn.stock import runs_only_library_code
from fas.ops import native, private
from fas.ops.backends import select
from fas.ops.recording import Recording, is_ordinary, record

MOST_BYTES = 128 * 2**20  # of one model's idle recordings
MOST_RECORDINGS = 16
MOST_COUNTED = 256  # kinds of call
LONGEST_WAIT = 512  # calls
REPAID_AFTER = 16  # replays, which save about what the recording cost

Forward = Callable[[Any], Any]


class Replayable(nn.Module):
    """Drops its recordings before its weights are converted or loaded, since they hold on to the old ones."""

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        forget_replays(self)
        return super()._apply(*arguments, **options)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        forget_replays(self)
        super()._load_from_state_dict(*arguments, **options)


def replayed(model: nn.Module, forward: Forward, x: Any) -> Any:
    """`forward(x)`, which must depend on nothing but `x` and the model."""
    if torch.compiler.is_compiling():
        return forward(x)
    if model.training or not isinstance(x, Tensor) or not x.is_cpu:
        forget_replays(model)
        return forward(x)
    return replays_of(model).run(model, forward, x) if _may_replay(x) else forward(x)


def forget_replays(model: nn.Module) -> None:
    """Training, or another device, has no use for their memory."""
    if not torch.compiler.is_compiling():
        vars(model).pop(UNWATCHED, None)


def _may_replay(x: Tensor) -> bool:
    """Not where autograd, a tracer, a mode or a subclass of Tensor expects to see each operation."""
    if torch.is_grad_enabled() or private.in_dispatch_mode() or torch.jit.is_tracing() or has_torch_function((x,)):
        return False
    if private.in_transform() or native.listening.recorder or not is_ordinary(x) or not x.numel():
        return False
    return select("auto", x.device, torch.float32) == "cpp"


@dataclass(eq=False)
class _Recorded:
    call: Hashable  # all that it depends on, other than the model
    snapshot: Snapshot
    recording: Recording
    replays: int = 0


class Replays:
    """The recordings of one model. A thread takes one out to use it, so there is no lock to wait for or to fork."""

    def __init__(self) -> None:
        self.idle: list[_Recorded] = []  # with the one used last at the end
        self.plain_calls: collections.Counter[Hashable] = collections.Counter()
        self.too_large: set[Hashable] = set()  # calls

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has other addresses, so it starts with none."""
        return Replays, ()

    def run(self, model: nn.Module, forward: Forward, x: Tensor) -> Any:
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        kernels = native.cpu_module(), torch.get_num_threads()
        call = (x.shape, x.stride(), x.dtype, autocast, torch.get_default_dtype(), kernels)
        if recorded := self._take(call, model):
            result = recorded.recording.replay(x)
            recorded.replays += 1
            if recorded.replays == REPAID_AFTER:
                self.plain_calls.pop(call, None)
            self._keep(recorded)
            return result
        if call in self.too_large or not (self._is_due(call) and _can_record(model)):
            return forward(x)
        snapshot = Snapshot([model])
        result, recording = record(forward, x)
        if recording and recording.size > MOST_BYTES:
            self.too_large.add(call)
        elif recording and snapshot.holds([model]):
            self._keep(_Recorded(call, snapshot, recording))
        return result

    def _take(self, call: Hashable, model: nn.Module) -> _Recorded | None:
        for recorded in self.idle[::-1]:
            if recorded.call == call and self._remove(recorded):
                if recorded.snapshot.holds([model]):
                    return recorded
                self.idle.clear()  # they may hold on to weights that were replaced
        return None

    def _keep(self, recorded: _Recorded) -> None:
        self.idle.append(recorded)
        size = 0
        for count, kept in enumerate(self.idle[::-1], 1):
            size += kept.recording.size
            if size > MOST_BYTES or count > MOST_RECORDINGS:
                self._remove(kept)

    def _remove(self, recorded: _Recorded) -> bool:
        """False if another thread was first."""
        try:
            self.idle.remove(recorded)
        except ValueError:
            return False
        return True

    def _is_due(self, call: Hashable) -> bool:
        """At the 2nd, 4th, 8th... call that found no recording, so that few are made where they do not last."""
        if len(self.plain_calls) > MOST_COUNTED:
            self.plain_calls.clear()
            self.too_large.clear()
        count = self.plain_calls[call] = self.plain_calls[call] + 1
        return (count > 1 and count.bit_count() == 1) or count % LONGEST_WAIT == 0


def replays_of(model: nn.Module) -> Replays:
    return vars(model).get(UNWATCHED) or vars(model).setdefault(UNWATCHED, Replays())


def _can_record(model: nn.Module) -> bool:
    modules = list(model.modules())
    if any(module.training for module in modules) or not runs_only_library_code(modules):
        return False
    attributes = (value for module in modules for value in vars(module).values() if isinstance(value, Tensor))
    if not all(map(is_ordinary, (*model.parameters(), *model.buffers(), *attributes))):
        return False
    # Another backend's launches would go unseen.
    return all(getattr(module, "kernels", "auto") in ("auto", "cpp") for module in modules)
