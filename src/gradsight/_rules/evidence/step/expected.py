"""Which of a step's weights are meant to train."""

from collections import Counter
from collections.abc import Sequence

from gradsight._core.ops import Op, OpGraph

from .case import Case
from .persistence import trained
from .routes import in_order

IF_MEANT = "If that is meant, name the weights in frozen=."


def not_excused(case: Case) -> list[str]:
    weights = case.ops.weights.items()
    return [name for name, w in weights if name not in case.frozen and not w.is_held_elsewhere]


def expected_to_train(case: Case) -> list[str]:
    """The weights that should train. A model that is left alone as a whole is another step's."""
    weights = case.ops.weights
    models = {None, *(weight.model for weight in weights.values() if weight.is_held)}
    return [name for name in not_excused(case) if weights[name].model in models]


def custom_gradient_after(ops: OpGraph, name: str) -> Op | None:
    made = (ops.producers[each] for each in ops.downstream([name]).intersection(ops.forward))
    return next(iter(in_order(ops, (op for op in made if op.role == "custom"))), None)


def mirror_the_trained(case: Case, names: Sequence[str]) -> bool:
    return len(names) > 1 and shapes_of(case.ops, names) == shapes_of(case.ops, trained(case))


def shapes_of(ops: OpGraph, names: Sequence[str]) -> Counter[object]:
    return Counter(ops.specs[name].shape for name in names)
