"""Python runs this as it starts, in the processes below `gradsight run`."""

import os
import sys
from contextlib import suppress
from importlib import import_module


def _start() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [each for each in sys.path if each != here]
    with suppress(ImportError):  # it may be another Python
        import_module("gradsight._workers").wait_for_training()
    ours = sys.modules.pop(__name__)
    try:
        import_module(__name__)  # the one that this file hides
    except ImportError:
        sys.modules[__name__] = ours


_start()
