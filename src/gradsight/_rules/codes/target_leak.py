"""target-leak: a model of sequences that can read its answer off its input."""

from collections.abc import Mapping, Sequence

import numpy as np

from gradsight._core.facts import LayerFacts
from gradsight._core.tensors import Array
from ..evidence.run.motion import nan_reduce
from ..evidence.run.progress import progress
from ..evidence.step.halves import moved
from ..evidence.step.pairings import pairings
from ..registry import Case, Finding, Findings, History, Rule

RULE = Rule("target-leak")

# The share of the labels that equal the input at some shift. Masking 15% of it leaves 0.87.
_EQUAL = 0.95
_LOOKS_AHEAD = 1e-6  # a share of attention. A causal mask leaves exactly 0
_HARM = "The loss may look fine, but the model cannot continue a text."


@RULE.on_step(115)
def in_step(case: Case) -> Findings:
    step = case.first
    shifts = step._measure("shifts")
    if finding := _judge(case, shifts, step._measure("lookahead"), step.names("state")):
        yield finding
    elif any(shares[1] > _EQUAL for shares in shifts.values()):
        yield from _by_experiment(case)


@RULE.on_run(15)
def in_run(history: History) -> Findings:
    shifts, lookaheads = (
        {
            name: nan_reduce(np.nanmedian, curve.values)
            for name, curve in history.measures(each).items()
        }
        for each in ("shifts", "lookahead")
    )
    if finding := _judge(history, shifts, lookaheads, history.names("state")):
        yield progress(history).added_to(finding, int(history.steps[0]))


def _judge(
    subject: Case | History,
    shifts: Mapping[str, Array],
    lookaheads: Mapping[str, Array],
    states: Sequence[str],
) -> Finding | None:
    if not shifts:
        return None
    target = next(iter(shifts))
    shares = np.max(list(shifts.values()), axis=0)
    same, next_one, second = shares[:3] > _EQUAL
    non_causal = [name for name, heads in lookaheads.items() if (heads > _LOOKS_AHEAD).any()]
    causal = [name for name, heads in lookaheads.items() if (heads <= _LOOKS_AHEAD).all()]
    one_way, both_ways = _recurrent_layers(subject, states)
    # Two recurrent layers may be an autoencoder's halves.
    if same and not next_one and (causal or (len(one_way) == 1 and not both_ways)):
        return RULE.finding(
            "warning",
            target,
            f"Each label is the token that the model is given at that position. {_HARM}",
            "Shift the labels by one position, so that each is the next token.",
        )
    if second and not (same or next_one):
        return RULE.finding(
            "warning",
            target,
            "Each label is the token two positions on, so the labels are shifted twice.",
            "If the model shifts the labels itself, as Hugging Face's do, give it the input ids as "
            "they are.",
        )
    if not next_one or causal or one_way:
        return None
    evidence = "Each label is the next position's input, and"
    if both_ways:
        message = f"{evidence} {both_ways[0]!r} reads in both directions. {_HARM}"
        return RULE.finding("warning", both_ways[0], message, "Let it read in one direction.")
    if non_causal and not shares[3:].any():  # a prompt, which has no labels, may see itself
        message = f"{evidence} {non_causal[0]!r} attends to later positions. {_HARM}"
        return RULE.finding("warning", non_causal[0], message, subject.wording.causal_mask)
    return None


def _recurrent_layers(
    subject: Case | History, states: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The recurrent layers that read in one direction, and those that read in both."""
    directions: dict[str, set[bool]] = {}
    for state in states:
        layer = state.partition(":")[0].partition("#")[0]
        wrapper = layer.rpartition("/")[0]
        if subject.facts.of(wrapper, LayerFacts).role == "recurrent":
            layer = wrapper
        directions.setdefault(layer, set()).add(bool(subject.facts.of(state, LayerFacts).backwards))
    both = [layer for layer, found in directions.items() if len(found) > 1]
    return [layer for layer in directions if layer not in both], both


def _by_experiment(case: Case) -> Findings:
    """Change each sequence's last token. That may move one prediction of each, and no more."""
    flow = case.flow
    given = {x.operand: flow.value(x.operand) for x in flow.weighted_ops if x.op.role == "lookup"}
    tokens = [(x, ids) for x, ids in given.items() if ids is not None and ids.ndim == 2]
    heads = [each for each in pairings(flow) if each.loss == "sparse" and each.target]
    if len(tokens) != 1 or len(heads) != 1:
        return
    (name, ids), logits = tokens[0], heads[0].prediction
    before = case.float64.evaluate([logits], {})[logits]
    classes = before.size / flow.size(heads[0].target or "")
    for axis in (0, 1):  # time may come first
        varied = ids.copy()
        last = np.moveaxis(varied, axis, 0)[-1]
        last[:] = np.where(last == ids.max(), ids.min(), ids.max())
        after = case.float64.evaluate([logits], {name: varied})[logits]
        if (count := moved(before, after).sum() / classes) > 1.5 * len(last):
            yield RULE.finding(
                "warning",
                flow.title(flow.original(name)),
                f"Each label is the next position's input. A change to the last token of "
                f"{len(last)} sequences moved {count:.0f} predictions, so later positions reach "
                f"earlier ones. {_HARM}",
                f"{case.wording.causal_mask} Pad convolutions on the left alone, and normalise "
                "each position by itself.",
            )
            return
