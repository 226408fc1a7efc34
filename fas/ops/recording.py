"""Records what a function does to CPU tensors, and does it again without the function, as a CUDA graph does.

Kernels are kept as their argument structs, and each run of them is replayed in one native call. The few operations
of torch between them are called again. Both work in the recording's own buffers. Weights are read where they lie, so
a write to one is seen; whoever replays must know that nothing else has changed.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fas.ops import native, private

Results = Sequence[Tensor | None]

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.new_empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty_strided)


class _Launches:
    """Consecutive kernels."""

    def __init__(self) -> None:
        self.kernels = native.cpu_extension().Launches()
        self.tensors: list[Tensor] = []  # whose addresses they hold

    def run(self) -> None:
        self.kernels.run(torch.get_num_threads())


class _TorchCall(NamedTuple):
    operation: Any
    arguments: Any
    options: Any
    result: Tensor | None  # None if it writes to an argument

    def run(self) -> None:
        found = self.operation(*self.arguments, **self.options)
        if self.result is not None:
            self.result.copy_(found)


class Recording(NamedTuple):
    """For one thread at a time."""

    argument: Tensor
    steps: list[_Launches | _TorchCall]
    results: Results
    buffers: list[UntypedStorage]

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(buffer.nbytes() for buffer in self.buffers)

    def replay(self, x: Tensor) -> Results:
        """The results are the caller's own."""
        self.argument.copy_(x)
        for step in self.steps:
            step.run()
        return _copies(self.results)


def record(function: Callable[[Tensor], Results], x: Tensor) -> tuple[Results, Recording | None]:
    """`function(x)` without gradients; and its recording, unless it did something that cannot be replayed."""
    recorder = _Recorder()
    with torch.inference_mode(False), torch.no_grad():  # the buffers must serve in both modes
        lent = recorder.buffers.lend_like(x.contiguous()).copy_(x)
        native.listening.recorder = recorder
        try:
            with private.in_this_thread(recorder):
                results = function(lent)
        finally:
            native.listening.recorder = None
        argument, results = recorder.buffers.unlent((lent, results))
    recording = Recording(argument, recorder.steps, results, list(recorder.buffers.memory.values()))
    return _copies(results), recording if recorder.is_replayable else None


def _copies(results: Results) -> Results:
    return [None if result is None else result.clone() for result in results]


class _Buffers:
    """Each is lent as a storage of its own, and is free again once the last tensor on that has gone."""

    def __init__(self) -> None:
        self.memory: dict[int, UntypedStorage] = {}  # by address, with the one lent last at the end
        self.loans: dict[int, weakref.ref[UntypedStorage]] = {}

    def lend_like(self, tensor: Tensor) -> Tensor:
        size = tensor.untyped_storage().nbytes()
        memory = self._take_free(size) or UntypedStorage(size)
        loan = memory[:size]
        self.memory[memory.data_ptr()] = memory
        self.loans[memory.data_ptr()] = weakref.ref(loan)
        return _laid_out_like(tensor, loan)

    def unlent(self, values: Any) -> Any:
        """The same tensors, in any nesting, as ones that keep no buffer from being lent again."""

        def directly(tensor: Tensor) -> Tensor:
            memory = self.memory.get(private.memory_address(tensor)) if _is_dense(tensor) else None
            return tensor if memory is None else _laid_out_like(tensor, memory)

        return private.map_only(Tensor, directly, values)

    def _take_free(self, size: int) -> UntypedStorage | None:
        """The latest that suits, as it is the likeliest to be in cache."""
        for address, memory in reversed(self.memory.items()):
            if self.loans[address]() is None and size <= memory.nbytes() <= 2 * size:
                return self.memory.pop(address)
        return None


def _laid_out_like(tensor: Tensor, memory: UntypedStorage) -> Tensor:
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided and value.is_cpu


class _Recorder(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.buffers = _Buffers()
        self.steps: list[_Launches | _TorchCall] = []
        self.is_replayable = True

    def add_launch(self, launch: Callable[..., None], fields: dict[str, Any]) -> None:
        last = self.steps[-1] if self.steps else None
        if not isinstance(last, _Launches):
            self.steps.append(last := _Launches())
        launch(last.kernels, fields)
        for value in fields.values():
            if isinstance(value, Tensor) and private.memory_address(value) not in self.buffers.memory:
                last.tensors.append(value)

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        native.listening.recorder = None  # a registered operator is replayed whole, with its launches
        try:
            result = operation(*arguments, **options)
        finally:
            native.listening.recorder = self
        if operation.is_view:
            return result
        if private.writes_to_an_argument(operation):
            self.is_replayable &= torch.Tag.inplace_view not in operation.tags
            self._add_call(operation, arguments, options, None)
            return result
        if types or not _is_dense(result):  # such as a number, on which Python may branch
            self.is_replayable = False
            return result
        if not result.numel() or _is_an_alias(result, private.leaves((arguments, options))):
            return result
        lent = self.buffers.lend_like(result)
        if operation.overloadpacket not in _ALLOCATIONS:
            self._add_call(operation, arguments, options, lent.copy_(result))
        return lent

    def _add_call(self, operation: Any, arguments: Any, options: Any, result: Tensor | None) -> None:
        self.steps.append(_TorchCall(operation, *self.buffers.unlent((arguments, options, result))))


def _is_an_alias(result: Tensor, arguments: list[Any]) -> bool:
    """Some operations return one without saying so."""
    address = private.memory_address(result)
    return any(_is_dense(value) and private.memory_address(value) == address for value in arguments)
