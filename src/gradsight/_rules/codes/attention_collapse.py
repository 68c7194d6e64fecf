"""attention-collapse: logits so large that each query sees a single key, and learns no more."""

from collections.abc import Collection

import numpy as np

from gradsight._core.errors import listing
from ..evidence.run.neurons import onset_of
from ..evidence.run.progress import progress
from ..registry import Findings, History, Rule

RULE = Rule("attention-collapse", symptom="stuck", explains=["fading"], is_damage=True)

# Healthy heads reach logits of 50, and a trained model has a few sharp ones with far more.
_HUGE, _GROWN, _BOUNDLESS = 100, 5, 1000
_NO_ENTROPY = 0.1  # in nats: one key has 98% of the weight
_LAST_STEPS = 8


@RULE.on_run(145)
def in_run(history: History) -> Findings:
    entropies, collapsed = history.measures("entropy"), {}
    if unseen := _unmeasured(history, entropies):
        history.skip(RULE.code, f"the heads of {listing(unseen)} were not measured")
    for layer, (_, logits) in history.measures("max_logit").items():
        late, entropy = (
            np.median(x[-_LAST_STEPS:], axis=0) for x in (logits, entropies[layer].values)
        )
        heads = (late > np.maximum(_HUGE, _GROWN * abs(logits[0]))) & (entropy < _NO_ENTROPY)
        if heads.mean() >= 1 / 2:
            collapsed[layer] = heads
    if not collapsed:
        return
    (layer, heads), *others = collapsed.items()
    steps, logits = history.measures("max_logit")[layer]
    largest, went = logits[:, heads].max(axis=1), progress(history)
    message = (
        f"In {heads.sum()} of the {len(heads)} heads of {layer!r}, the largest logit grew from "
        f"{largest[0]:.3g} to {largest[-1]:.3g}, and the mean entropy fell to "
        f"{entropies[layer].values[-1, heads].mean():.2g}. Each query sees one key, and passes "
        "almost no gradient."
    )
    if others:
        message += f" The same goes for {listing(name for name, _ in others)}."
    yield RULE.finding(
        went.severity if largest[-1] > _BOUNDLESS else went.symptom_severity,
        layer,
        f"{message} {went}",
        "See that the logits are divided by the square root of a head's width. Then lower the "
        "learning rate, or normalise the queries and keys.",
        onset_of(steps, largest > _HUGE),
    )


def _unmeasured(history: History, measured: Collection[str]) -> list[str]:
    """The attention layers that have no measures, of their own or of a layer inside them."""
    names = [x for x in history.names("activation") if "Attention" in (history.layer(x).type or "")]
    layers = dict.fromkeys(name.partition(":")[0].partition("#")[0] for name in names)
    return [layer for layer in layers if not any(each.startswith(layer) for each in measured)]
