"""`gs.debug`."""

from contextlib import ExitStack
from typing import Any, Self

import wrapt

from gradsight._api.attachments import Observing
from gradsight._core.errors import GradsightError
from gradsight._recording.allowance import DEFAULT_MEMORY
from .filters import NON_FINITE, Filter
from .stopper import Stopper


class Debugger(Observing):
    """Stops training at a prompt until it is closed. `gs.debug` makes one."""

    def __init__(self, target: Any, optimizer: Any, memory: float = DEFAULT_MEMORY) -> None:
        self._stopper = Stopper(memory)
        super().__init__(self._stopper)
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._attachments.attach(target, optimizer)
            on_failure.pop_all()

    def add_tensor_filter(self, filter_name: str, tensor_filter: Filter) -> None:
        """Name a test for `run -f` and `lt -f`. It is called with a datum and a NumPy array."""
        if not (isinstance(filter_name, str) and filter_name and callable(tensor_filter)):
            raise GradsightError("add_tensor_filter takes a name, then a function(datum, tensor).")
        if filter_name != NON_FINITE:  # tfdbg's users add its own, which ours stands for
            self._stopper.filters[filter_name] = tensor_filter

    def _finish(self, complain: bool) -> None:
        self._stopper.close()
        if complain and not self._stopper.has_stopped:
            self._stopper.warn(
                "no step",
                "the debugger saw no training step, so it never stopped. Train while it is open; "
                "evaluation and prediction are not steps.",
            )


class _DebuggedSession(wrapt.ObjectProxy):
    """A `tf.compat.v1` session that also closes its debugger, as tfdbg's wrapper did."""

    def __init__(self, session: Any, debugger: Debugger) -> None:
        super().__init__(session)
        self._self_debugger = debugger

    def add_tensor_filter(self, filter_name: str, tensor_filter: Filter) -> None:
        self._self_debugger.add_tensor_filter(filter_name, tensor_filter)

    def close(self) -> None:
        self._self_debugger.close()
        self.__wrapped__.close()

    def __enter__(self) -> Self:
        self.__wrapped__.__enter__()
        return self

    def __exit__(self, *error: Any) -> Any:
        self._self_debugger.__exit__(*error)
        return self.__wrapped__.__exit__(*error)


def debug(target: Any, optimizer: Any = None, *, memory: float = DEFAULT_MEMORY) -> Any:
    """As `watch`, but stop at a prompt after the first training step.

    Args:
        target: As for `watch`.
        optimizer: One or a list, at whose steps alone to stop.
        memory: The bytes that a step's values may take. Of the rest, statistics are kept.

    Returns:
        For a session, a session to use in its place. Else a context manager with `close`. Either
        has `add_tensor_filter(name, test)`.

    >>> import io, sys
    >>> sys.stdin = io.StringIO("pt 2.bias\\ncontinue\\n")  # as if typed at the prompt
    >>> with gs.debug(model):
    ...     train_step(x, y)
    Stopped after step 0 of SGD, ...
    gradsight> pt 2.bias ...
    """
    debugger = Debugger(target, optimizer, memory)
    is_session = hasattr(target, "run") and hasattr(target, "graph")
    return _DebuggedSession(target, debugger) if is_session else debugger
