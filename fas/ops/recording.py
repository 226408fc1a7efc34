"""Records what a function does to CPU tensors, and does it again without the function, as a CUDA graph does.

Kernels are kept as their argument structs, and each run of them is replayed in one native call. The few operations
of torch between them are called again. Both work in the recording's own buffers. Weights are read where they lie, so
a write to one is seen; whoever replays must know that nothing else has changed.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fas.ops import native, private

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
    results: tuple[Tensor, ...] = ()  # to copy its own into, unless it writes to an argument

    def run(self) -> None:
        found = self.operation(*self.arguments, **self.options)
        for result, value in zip(self.results, found if isinstance(found, tuple) else (found,), strict=False):
            result.copy_(value)


class Recording(NamedTuple):
    """For one thread at a time."""

    argument: Tensor
    steps: list[_Launches | _TorchCall]
    result: Tensor
    buffers: list[UntypedStorage]
    size: int  # of the buffers, in bytes

    def replay(self, x: Tensor) -> Tensor:
        """The result is the caller's own."""
        if torch.is_autocast_enabled("cpu"):  # its casts are among the steps
            with torch.autocast("cpu", enabled=False):
                return self.replay(x)
        self.argument.copy_(x)
        for step in self.steps:
            step.run()
        return self.result.clone()


def record(function: Callable[[Tensor], Any], x: Tensor) -> tuple[Any, Recording | None]:
    """`function(x)` without gradients; and its recording, unless it did something that cannot be replayed."""
    recorder = _Recorder()
    # The buffers must serve in and out of inference mode, and a cast from autocast's cache would pass for a constant.
    uncached = torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"), cache_enabled=False)
    with torch.inference_mode(False), torch.no_grad(), uncached:
        lent = recorder.buffers.lend_like(torch.empty_like(x)).copy_(x)
        native.listening.recorder = recorder
        try:
            with private.in_this_thread(recorder):
                result = function(lent)
        finally:
            native.listening.recorder = None
        if not (recorder.is_replayable and is_ordinary(result)):
            return private.map_only(Tensor, Tensor.clone, result), None
        argument, result = recorder.buffers.unlent((lent, result))
    buffers = list(recorder.buffers.memory.values())
    size = sum(buffer.nbytes() for buffer in buffers)
    return result.clone(), Recording(argument, recorder.steps, result, buffers, size)


class _Buffers:
    """Each is lent as a storage of its own, and is free again once the last tensor on that has gone."""

    def __init__(self) -> None:
        self.memory: dict[int, UntypedStorage] = {}  # by address, with the one lent last at the end
        self.loans: dict[int, weakref.ref[UntypedStorage]] = {}

    def lend_like(self, tensor: Tensor) -> Tensor:
        size = tensor.untyped_storage().nbytes()
        if not size:
            return tensor
        memory = self._take_free(size) or UntypedStorage(size)
        loan = memory[:size]
        self.memory[memory.data_ptr()] = memory
        self.loans[memory.data_ptr()] = weakref.ref(loan)
        return _laid_out_like(tensor, loan)

    def holds(self, value: Any) -> bool:
        return is_ordinary(value) and private.memory_address(value) in self.memory

    def unlent(self, values: Any) -> Any:
        """The same tensors, in any nesting, as ones that keep no buffer from being lent again."""

        def directly(tensor: Tensor) -> Tensor:
            return _laid_out_like(tensor, self.memory[private.memory_address(tensor)]) if self.holds(tensor) else tensor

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


def is_ordinary(value: Any) -> bool:
    """A dense tensor on the CPU, of no subclass."""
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
        for value in private.leaves(fields):
            if isinstance(value, Tensor) and not self.buffers.holds(value):
                last.tensors.append(value)

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        native.listening.recorder = None  # a registered operator is replayed whole, with its launches
        try:
            result = operation(*arguments, **options)
        finally:
            native.listening.recorder = self
        if types or _depends_on_values(operation, arguments):
            self.is_replayable = False
        elif written := private.written_arguments(operation, arguments, options):
            self.is_replayable &= all(map(self.buffers.holds, written)) and torch.Tag.inplace_view not in operation.tags
            self._add_call(operation, arguments, options)
        elif not operation.is_view:
            return self._into_buffers(operation, arguments, options, result)
        return result

    def _into_buffers(self, operation: Any, arguments: Any, options: Any, result: Any) -> Any:
        """Records an operation that returns new tensors."""
        results = result if isinstance(result, tuple) else (result,)
        if not all(map(is_ordinary, results)):  # such as a number, on which Python may branch
            self.is_replayable = False
            return result
        given = private.leaves((arguments, options))
        if any(_is_an_alias(each, given) for each in results):
            self.is_replayable &= len(results) == 1
            return result
        lent = tuple(map(self.buffers.lend_like, results))
        if operation.overloadpacket not in _ALLOCATIONS:
            for buffer, value in zip(lent, results, strict=True):
                buffer.copy_(value)
            if operation is private.CAST:
                self._add_call(Tensor.copy_, (lent[0], arguments[0]), {})
            elif with_out := private.with_out(operation):
                self._add_call(with_out, arguments, options | {"out": lent[0]})
            else:
                self._add_call(operation, arguments, options, lent)
        return lent if isinstance(result, tuple) else lent[0]

    def _add_call(self, operation: Any, arguments: Any, options: Any, results: tuple[Tensor, ...] = ()) -> None:
        self.steps.append(_TorchCall(operation, *self.buffers.unlent((arguments, options, results))))


def _depends_on_values(operation: Any, arguments: Any) -> bool:
    """Whether the shape of its result does."""
    if operation is _aten.index.Tensor:
        return any(index is not None and index.dtype is not torch.long for index in arguments[1])
    return torch.Tag.dynamic_output_shape in operation.tags


def _is_an_alias(result: Tensor, arguments: list[Any]) -> bool:
    """Some operations return one without saying so."""
    address = private.memory_address(result)
    return address != 0 and any(is_ordinary(value) and private.memory_address(value) == address for value in arguments)
