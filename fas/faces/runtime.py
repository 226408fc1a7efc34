"""Opens onnxruntime's sessions, in a way that suits a server."""

import ctypes
import os
import weakref
from pathlib import Path

# Its telemetry reports to its maker over the network, from a thread that makes a forked process hang or abort at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from onnxruntime import ExecutionOrder, GraphOptimizationLevel, SessionOptions
from onnxruntime import InferenceSession as Session

_threaded: weakref.WeakSet[Session] = weakref.WeakSet()


def open_session(model: bytes | Path, threads: int = 1, brief: bool = False) -> Session:
    """With one thread it runs in its caller's, and so survives a fork. With more, a forked child must open its own.

    A `brief` one leaves the graph and its weights as they are stored. It opens sooner and smaller, and runs slower.
    """
    options = SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False  # it would keep a plan for every size of picture
    options.log_severity_level = 4  # what goes wrong is raised
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads leave the CPU to others
    if brief:
        options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.execution_order = ExecutionOrder.PRIORITY_BASED  # the file's, which widens one matrix at a time
    session = Session(model, options, ["CPUExecutionProvider"])
    if threads > 1:
        _threaded.add(session)
    return session


def _never_close_threaded_sessions() -> None:
    """Closing one waits for its threads, which a forked child does not have."""
    for session in _threaded:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


os.register_at_fork(after_in_child=_never_close_threaded_sessions)
