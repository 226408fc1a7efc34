"""Inference on a CPU replays the blocks' pass from a recording, which saves the Python around a hundred kernels.

Only a pass that runs none of a user's code is recorded, and it is replayed only while its snapshot holds.
"""

import collections
import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from fas.nn.adapter import Taps
from fas.nn.context import ForwardPass, Types
from fas.nn.frozen import autocast_dtype
from fas.nn.snapshot import Snapshot
from fas.ops import native, private
from fas.ops.backends import select
from fas.ops.recording import Recording, Results, record

MOST_BYTES = 128 * 2**20  # of one model's idle recordings
MOST_RECORDINGS = 16
MOST_COUNTED = 256  # kinds of call
LONGEST_WAIT = 512  # calls
REPAID_AFTER = 16  # replays, which save about what the recording cost

_TAPS = [field.name for field in dataclasses.fields(Taps)]


def may_replay(x: Tensor, forward_pass: ForwardPass) -> bool:
    """Not where a tracer, a mode or a subclass of Tensor expects to see each operation."""
    if torch.is_grad_enabled() or not x.is_cpu or not x.numel() or forward_pass.grid is None or forward_pass.taps:
        return False
    if type(x) is not Tensor or private.in_dispatch_mode() or torch.jit.is_tracing() or has_torch_function((x,)):
        return False
    return select("auto", x.device, autocast_dtype(x) or x.dtype) == "cpp"


@dataclass(eq=False)
class _Recorded:
    call: Hashable  # all that it depends on, other than the modules
    snapshot: Snapshot
    recording: Recording
    replays: int = 0


class Replays:
    """The recordings of one `Blocks`. A thread takes one out to use it, so there is no lock to wait for or to fork."""

    def __init__(self) -> None:
        self.idle: list[_Recorded] = []  # with the one used last at the end
        self.plain_calls: collections.Counter[Hashable] = collections.Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has other addresses, so it starts with none."""
        return Replays, ()

    def run(self, blocks: Any, x: Tensor, types: Types, forward_pass: ForwardPass) -> Tensor:
        """`blocks.run`."""

        def plain(x: Tensor) -> Results:
            own = dataclasses.replace(forward_pass, taps=None if forward_pass.taps is None else [])
            tokens = blocks.run(x, types, own)
            return [tokens, *(getattr(taps, name) for taps in own.taps or () for name in _TAPS)]

        asked = forward_pass.trimmed is blocks, forward_pass.taps is None, forward_pass.tapped, forward_pass.kept_from
        call = (x.shape, types, forward_pass.grid, asked, native.cpu_module(), torch.get_num_threads())
        if recorded := self._take(call, blocks):
            with types.autocast(False):
                results = recorded.recording.replay(x)
            recorded.replays += 1
            if recorded.replays == REPAID_AFTER:
                self.plain_calls.pop(call, None)
            self._keep(recorded)
        elif self._is_due(call) and _can_record(blocks, x, types):
            snapshot = Snapshot(blocks)
            results, recording = record(plain, x)
            if recording and recording.size <= MOST_BYTES and snapshot.holds(blocks):
                self._keep(_Recorded(call, snapshot, recording))
        else:
            return blocks.run(x, types, forward_pass)
        tokens, *tapped = results
        if forward_pass.taps is not None:
            forward_pass.taps += [Taps(*tapped[i : i + len(_TAPS)]) for i in range(0, len(tapped), len(_TAPS))]
        assert tokens is not None
        return tokens

    def _take(self, call: Hashable, blocks: Any) -> _Recorded | None:
        for recorded in self.idle[::-1]:
            if recorded.call == call and self._remove(recorded):
                if recorded.snapshot.holds(blocks):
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
        count = self.plain_calls[call] = self.plain_calls[call] + 1
        return (count > 1 and count.bit_count() == 1) or count % LONGEST_WAIT == 0


def _can_record(blocks: Any, x: Tensor, types: Types) -> bool:
    """Another backend's launches would go unseen."""
    if not blocks.runs_only_our_code(types):
        return False
    kernels = {module.kernels for module in blocks.modules() if hasattr(module, "kernels")}
    return all(select(name, x.device, types.compute) == "cpp" for name in kernels)
