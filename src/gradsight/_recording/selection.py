"""Which tensors are recorded, and what of each."""

import re
from collections.abc import Mapping

import numpy as np

from gradsight._core import patterns
from gradsight._core.errors import GradsightError
from gradsight._core.patterns import ElementPattern, Patterns
from gradsight._core.tensors import WEIGHT_KINDS, Array

MOST_CURVES = 10_000
MOST_CALLS = 10_000  # of one layer in a step
MOST_OUTPUTS = 100_000  # names of activations and states in a run


class Selection:
    def __init__(
        self,
        include: Patterns | None = None,
        exclude: Patterns | None = None,
        elements: Patterns | None = None,
        tensors: Patterns | None = None,
    ) -> None:
        self._include = patterns.as_patterns(include, "include")
        self._exclude = patterns.as_patterns(exclude, "exclude")
        self._tensors = patterns.as_patterns(tensors, "tensors")
        self._elements = list(map(ElementPattern.parse, patterns.as_patterns(elements, "elements")))
        self._wanted: dict[str, bool] = {}  # every name that was offered
        self._plain: dict[str, bool | None] = {}
        self._outputs: set[str] = set()
        self.limits_met: dict[str, str] = {}  # a warning for each
        self._weights: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, Array] = {}

    def wants(self, name: str) -> bool:
        if name not in self._wanted:
            included = not self._include or any(patterns.covers(p, name) for p in self._include)
            is_chosen = included or self._is_asked_by_name(name)
            excluded = any(patterns.covers(pattern, name) for pattern in self._exclude)
            self._wanted[name] = is_chosen and not excluded
        return self._wanted[name]

    def wants_only_statistics(self, name: str, kind: str) -> bool | None:
        """False if its elements or its whole values may be wanted too, and None if nothing is."""
        if name not in self._plain:
            is_plain = not self._is_asked_by_name(name)
            is_wanted = self.wants(name) and (kind in WEIGHT_KINDS or self.admits(name))
            self._plain[name] = is_plain if is_wanted else None
        return self._plain[name]

    def _is_asked_by_name(self, name: str) -> bool:
        """Whether `tensors=` or `elements=` matches the name."""
        asked = [*self._tensors, *(pattern.name for pattern in self._elements)]
        return any(patterns.matches(pattern, name) for pattern in asked)

    def admits(self, output: str) -> bool:
        """Whether the output is within the limits, which keep a runaway loop off the disk."""
        if output in self._outputs:
            return True
        call = re.fullmatch(r"(.*)#(\d+)(:.*)?", output)
        if call and int(call[2]) > MOST_CALLS:
            self.limits_met.setdefault(
                "calls",
                f"{call[1]!r} is called more than {MOST_CALLS:,} times in a step. Later calls of "
                "any layer are not recorded, though they count in its weights' gradients. To "
                "record less of it, pass exclude=.",
            )
        elif len(self._outputs) >= MOST_OUTPUTS:
            self.limits_met.setdefault(
                "outputs",
                f"the layers have more than {MOST_OUTPUTS:,} outputs. From {output!r} on they are "
                "not recorded, though all weights are. Choose among them with include=.",
            )
        else:
            self._outputs.add(output)
            return True
        self._wanted[output] = False
        return False

    def wants_part_of(self, layer: str) -> bool:
        """Whether the layer is wanted, or may be by a name like `layer#2` or `layer:logits`."""
        if self.wants(layer):
            return True
        partial = (re.search("[:#]", pattern) for pattern in (*self._include, *self._tensors))
        return any(partial) and not any(patterns.covers(p, layer) for p in self._exclude)

    def wants_whole(self, name: str) -> bool:
        return bool(self._tensors) and any(patterns.matches(p, name) for p in self._tensors)

    def places(self, weight: str, shape: tuple[int, ...]) -> Array | None:
        """The chosen elements of a weight. If it is new, this may raise as `learn_weights` does."""
        if weight not in self._weights:
            self.learn_weights({weight: shape})
        return self._places.get(weight)

    def learn_weights(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Resolve `elements`. A pattern that cannot be met is dropped, and raises."""
        new = {name: shape for name, shape in shapes.items() if name not in self._weights}
        if not new:
            return
        self._weights |= new
        refusals = []
        for pattern in list(self._elements):
            try:
                self._resolve(pattern, new)
            except GradsightError as refusal:
                self._elements.remove(pattern)
                refusals.append(str(refusal))
        if refusals:
            raise GradsightError(" ".join(refusals))

    def refuse_elements(self, weight: str) -> bool:
        """Record no element of this weight, and tell whether any was asked for."""
        self._weights.setdefault(weight, ())
        self._places.pop(weight, None)
        return any(patterns.matches(pattern.name, weight) for pattern in self._elements)

    def _resolve(self, pattern: ElementPattern, shapes: Mapping[str, tuple[int, ...]]) -> None:
        found = {n: shape for n, shape in shapes.items() if patterns.matches(pattern.name, n)}
        count = sum(pattern.count(shape) for shape in found.values())
        count += sum(places.size for places in self._places.values())
        if count > MOST_CURVES:
            name = max(found, key=lambda name: pattern.count(found[name]))
            corner = ", ".join([":3"] * len(found[name]))
            raise GradsightError(
                f"elements={pattern.text!r} would make {count:,} curves, and the limit is "
                f"{MOST_CURVES:,}. Narrow it, as in '{name}[{corner}]', or use tensors=."
            )
        for name, shape in found.items():
            earlier = self._places.get(name, np.empty(0, np.int64))
            self._places[name] = np.union1d(earlier, pattern.places(shape))

    def unmatched_elements(self) -> list[str]:
        """A complaint for each pattern of `elements` that no weight so far has matched."""
        return [
            f"elements=: {patterns.no_match(pattern.name, self._weights)}"
            for pattern in self._elements
            if self._weights and not any(patterns.matches(pattern.name, n) for n in self._weights)
        ]

    def unmatched(self) -> list[str]:
        """A complaint for each pattern, of any argument, that no name so far has matched."""
        names = [*self._wanted, *self._weights]
        arguments = [
            ("include", self._include, patterns.covers),
            ("exclude", self._exclude, patterns.covers),
            ("tensors", self._tensors, patterns.matches),
        ]
        return self.unmatched_elements() + [
            f"{argument}=: {patterns.no_match(pattern, names)}"
            for argument, given, fits in arguments
            for pattern in given
            if not any(fits(pattern, name) for name in names)
        ]
