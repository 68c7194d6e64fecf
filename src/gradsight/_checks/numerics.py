"""Backpropagation against finite differences."""

from collections.abc import Iterator

from gradsight._checks.case import Case
from gradsight._core.findings import Finding


def wrong_gradients(case: Case) -> Iterator[Finding]:
    case.skip("wrong-gradient", "finite differences are not built yet")
    yield from ()
