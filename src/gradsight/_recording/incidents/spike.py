"""Whether a few examples carry a spike's gradient, or the whole batch does."""

from collections.abc import Iterator

import numpy as np

from gradsight._core.snapshot import Snapshot
from gradsight._core.tensors import TARGET, Array
from .case import Suspect, Verdict
from .examples import Layout, in_words, input_or_target
from .replay import Replay

_OUTLYING = 5  # times the median example
_FEW = 1 / 3  # of the batch
_MOST_REPLAYS = 32  # of micro-batches


def explain(suspect: Suspect, leap: str) -> Verdict:
    """`leap` says what leapt, and how far."""
    shares, worst = [], Replay(obstacle="its backward pass was not seen")
    for place, layout in enumerate(suspect.layouts[:_MOST_REPLAYS]):
        found = suspect.replay(place)
        if found.obstacle or found.snapshot is None:
            return _blame_batch(suspect, leap, found)
        shares.append(_shares(found, found.snapshot, layout))
        if shares[-1].sum() >= max(each.sum() for each in shares):
            worst = found
    whole = np.concatenate([np.empty(0), *shares])
    if not whole.any():
        return _blame_batch(suspect, leap, worst)
    if not (examples := _outliers(whole)):
        message = f"{leap} No few examples carry its gradient: the whole batch does."
        fix = "Look at that batch. If it is sound, lower the rate or clip the gradients."
        return Verdict("spike", None, message, fix, worst)
    share = whole[examples].sum() / whole.sum()
    message = f"{leap} Of {len(whole)}, {in_words(examples)} gave {share:.0%} of the gradient."
    name, evidence = next(
        ((name, text) for name, rows, text in _odd_rows(suspect) if set(rows) & set(examples)),
        (None, ""),
    )
    fix = "Look at those examples and their labels in Run.incidents(). Clipping limits the harm."
    return Verdict("spike", name, message + evidence, fix, worst, examples)


def _shares(found: Replay, snapshot: Snapshot, layout: Layout) -> Array:
    """An estimate of each example's gradient norm.

    A kernel's gradient for one example is the outer product of its input and its output's gradient.
    """
    total, input_norms = np.zeros(layout.size), np.ones(layout.size)
    trained = {facts.get("layer") for facts in snapshot.facts.values()}
    for (name, kind), norms in found.norms.items():
        if kind == "activation" and not name.startswith(TARGET):
            grad_norms = found.norms.get((name, "activation_grad"))
            if grad_norms is not None and name.removesuffix(":logits").partition("#")[0] in trained:
                is_lookup = snapshot.facts.get(name, {}).get("role") == "lookup"
                total += (grad_norms * (1 if is_lookup else np.hypot(input_norms, 1))) ** 2
            if not name.endswith(":logits"):
                input_norms = norms
    if not total.any() and (ops := snapshot.ops):  # bare weights have no layers
        for op in (op for name in ops.weights for op in ops.consumers[name] if not op.is_backward):
            gradient = ops.gradient(op.outputs[0]) if op.outputs else None
            if gradient is not None and (grad_norms := layout.norms(gradient)) is not None:
                total += grad_norms**2
    return np.sqrt(np.nan_to_num(total))


def _outliers(sizes: Array) -> list[int]:
    """The few that stand out, if they make up most of the sum."""
    typical = np.sort(sizes)[(len(sizes) - 1) // 2]
    [chosen] = np.nonzero(sizes > max(_OUTLYING * typical, sizes.max() / 10))
    is_few = len(chosen) <= max(_FEW * len(sizes), 1)
    return chosen.tolist() if is_few and sizes[chosen].sum() >= sizes.sum() / 2 else []


def _odd_rows(suspect: Suspect) -> Iterator[tuple[str, list[int], str]]:
    """Each array of the batch that has a few huge examples, with those and a sentence."""
    for name in suspect.batches[0] if suspect.batches else ():
        pairs = zip(suspect.layouts, suspect.batches, strict=True)
        parts = [x.norms(batch[name]) for x, batch in pairs if name in batch]
        if suspect.batches[0][name].dtype.kind == "f" and all(x is not None for x in parts):
            norms = np.concatenate([part for part in parts if part is not None])
            if rows := _outliers(norms):
                sizes = f"{norms.max():.3g}, where the median example's is {np.median(norms):.3g}"
                yield input_or_target(name), rows, f" The norm of {name} reaches {sizes}."


def _blame_batch(suspect: Suspect, leap: str, found: Replay) -> Verdict:
    fix = "Look at that batch in Run.incidents(). If it is sound, lower the rate or clip."
    for name, rows, text in _odd_rows(suspect):
        return Verdict(
            "spike", name, f"{leap}{text} That is in {in_words(rows)}.", fix, found, rows
        )
    return Verdict("spike", None, leap, fix, found)
