"""The layers that are unlike the same layer of the blocks around them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median

from .blocks import Stack

Figure = Mapping[str, float | None]  # one size of each layer, in forward order

_FEWEST_BLOCKS = 4
_NEIGHBOURS = 2  # on each side. A trend with depth is no oddity
_LEAST_DECADES, _TIMES_USUAL = 1.0, 5.0
_ZERO = -60.0  # as a logarithm


def outliers(stacks: Sequence[Stack], figures: Sequence[Figure]) -> list[str]:
    """The oddest first. Where NaN or Inf begins and ends is odd in any layer."""
    found: dict[str, float] = {}
    for figure in figures:
        broken = [name for name, x in figure.items() if x is not None and not math.isfinite(x)]
        if len(broken) < sum(x is not None for x in figure.values()):
            found |= dict.fromkeys(broken[:1] + broken[-1:], math.inf)
        for names in (names for stack in stacks for names in stack.parts.values()):
            for name, decades in _among(names, figure):
                found[name] = max(decades, found.get(name, 0))
    return sorted(found, key=found.__getitem__, reverse=True)


def _among(names: Sequence[str | None], figure: Figure) -> Iterator[tuple[str, float]]:
    sizes = {name: figure.get(name) for name in names if name}
    finite = {name: x for name, x in sizes.items() if x is not None and math.isfinite(x)}
    logs = [math.log10(x) if x > 0 else _ZERO for x in finite.values()]
    if len(logs) < _FEWEST_BLOCKS:
        return
    slope = median(b - a for a, b in pairwise(logs))
    gaps = [abs(own - _expected(logs, place, slope)) for place, own in enumerate(logs)]
    limit = max(_LEAST_DECADES, _TIMES_USUAL * median(gaps))
    yield from ((name, gap) for name, gap in zip(finite, gaps, strict=True) if gap > limit)


def _expected(logs: Sequence[float], place: int, slope: float) -> float:
    """From its neighbours, each carried along the usual slope."""
    start = min(max(place - _NEIGHBOURS, 0), max(len(logs) - 2 * _NEIGHBOURS - 1, 0))
    near = range(start, min(start + 2 * _NEIGHBOURS + 1, len(logs)))
    return median(logs[other] + slope * (place - other) for other in near if other != place)
