"""router-collapse: a mixture of experts that sends nearly all tokens to the same few."""

import numpy as np

from gradsight._core.errors import listing
from ..evidence.run.neurons import onset_of
from ..evidence.run.progress import PATIENCE, progress
from ..registry import Findings, History, Rule

RULE = Rule("router-collapse", symptom="stuck")

_NEARLY_ALL, _FEW = 0.9, 0.25  # of the tokens, and of the experts


@RULE.on_run(146)
def in_run(history: History) -> Findings:
    went, tokens, collapsed = progress(history), history.measures("tokens"), []
    for router, (steps, loads) in history.measures("load").items():
        experts = loads.shape[1]
        few = max(round(loads.sum() / tokens[router].values.sum()), int(_FEW * experts))
        late = loads[steps >= steps[-1] - (steps[-1] - steps[0]) // 4].sum(axis=0)
        busiest = np.argsort(-late)[:few]
        if 2 * few <= experts and (share := late[busiest].sum() / late.sum()) > _NEARLY_ALL:
            is_skewed = loads[:, busiest].sum(axis=1) > (2 * _NEARLY_ALL - 1) * loads.sum(axis=1)
            load = f"{share:.0%} of its tokens to {few} of its {experts}"
            collapsed.append((router, load, onset_of(steps, is_skewed)))
    if not collapsed:
        return
    (router, load, onset), *others = collapsed
    message = f"In the last quarter of the run, {router!r} sent {load} experts."
    if others:
        message += f" The same goes for {listing(name for name, *_ in others)}."
    # A balancing loss takes some dozens of steps to even out a skewed start.
    has_lasted = history.steps[-1] - onset >= PATIENCE / 2 and len(went.curve.steps) > PATIENCE
    yield RULE.finding(
        "warning" if has_lasted and not went.arrived_trained else "note",
        router,
        f"{message} The others learn next to nothing. {went}",
        "Add a load-balancing loss, with a factor of about 0.01. If there is one, check its sign, "
        "and that it is added to the loss.",
        onset,
    )
