"""Runs one rule of `check` or `diagnose`. A rule that fails is reported, and the rest go on."""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

import numpy as np

from gradsight._core.errors import GradsightError
from gradsight._core.findings import Code, Finding


class Subject(Protocol):
    def skip(self, code: Code, why: str, /) -> None: ...


S = TypeVar("S", bound=Subject)


def apply(rule: Callable[[S], Iterable[Finding]], code: Code, subject: S) -> list[Finding]:
    found: list[Finding] = []
    try:
        with np.errstate(all="ignore"):  # faulty training overflows in our sums too
            found.extend(rule(subject))
    except GradsightError as error:
        subject.skip(code, str(error))
    except Exception as error:  # noqa: BLE001
        why = f"the rule failed ({type(error).__name__}: {error}). Please report this."
        subject.skip(code, why)
    return found
