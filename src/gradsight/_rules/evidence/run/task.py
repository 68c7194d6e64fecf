"""What a run's loss can tell: what a constant guess scores, and whether it measures progress."""

import math

import numpy as np

from gradsight._core.facts import LossFacts, OptimizerFacts, optimizer_key
from gradsight._core.tensors import INPUT, OUTPUT, TARGET, Array
from gradsight._store.rows import SCALAR
from .history import Curve, History, Series
from .motion import layers, matrices
from .wiring import Wiring, by_neuron, ends

# Class frequencies are known once each class that occurs has about this many labels.
_LABELS_A_CLASS = 5
# An untrained model's first loss lies within this share of that of equal odds.
_NEAR = 0.12
# Targets have moved if their mean has, by this many of their first standard deviations.
_DRIFT = 1.0
# No initialiser draws an element this many deviations beyond what a normal sample's largest is.
_OUTLIER, _FEWEST_ELEMENTS = 1.5, 1000
_MANY = 1 / 3  # of a model's layers


def constant_guess(history: History, first: float) -> float | None:
    """The loss of the best output that ignores the input. None unless the record shows it."""
    targets = ends(history, TARGET)
    if len(targets) != 1:
        return None if targets else _without_targets(history, first)
    facts, target = history.facts.of(targets[0], LossFacts), history[targets[0], "activation"]
    if facts.is_summed or not (target := target.where(target.is_finite)).steps.size:
        return None
    if counts := history.measures("class_counts").get(targets[0]):
        return _entropy(counts.values.sum(axis=0))
    if facts.classes and facts.loss_kind == "categorical":
        return _entropy(_column_means(history, targets[0], facts.classes) * target.count.sum())
    if facts.classes:
        return math.log(facts.classes) or None
    if facts.loss_kind == "binary":
        shares = _column_means(history, targets[0], 0)
        return float(np.mean([_binary_entropy(share) or 0 for share in shares])) or None
    if facts.loss_kind == "distance":
        is_squared = any(
            x in (facts.loss or "").lower() for x in ("mse", "squared_error", "squarederror")
        )
        return _variance(history, targets[0], target) if is_squared else None
    return _from_shapes(history, target, first)


def _entropy(counts: Array) -> float | None:
    seen = counts[counts > 0]
    if seen.sum() < _LABELS_A_CLASS * max(len(seen), 1):
        return math.log(len(counts)) or None
    return float(-np.dot(seen, np.log(seen / seen.sum())) / seen.sum()) or None


def _binary_entropy(share: float) -> float | None:
    return _entropy(np.array([share, 1 - share]) * 1e6)  # as counts, so many that they are trusted


def _at_equal_odds(output_shape: tuple[int, ...]) -> float:
    return math.log(max(output_shape[-1] if len(output_shape) > 1 else 1, 2))


def _column_means(history: History, name: str, classes: int) -> Array:
    """The mean of each of the target's columns."""
    found = by_neuron(history, "activation", ["mean"], history.steps[:64], [name]).get(name)
    if found is not None and len(history.shape(name)) > 1:
        width = found.values.shape[-1]
        if width and classes in (0, width):
            return np.asarray(np.nanmean(found.values[0], axis=0))
    return np.full(classes or 1, np.nanmean(history[name, "activation"].mean))


def _variance(history: History, name: str, target: Series) -> float | None:
    """The targets' variance about each column's own mean, which a bias can learn."""
    return float(np.mean(target.rms**2) - np.mean(_column_means(history, name, 0) ** 2)) or None


def _without_targets(history: History, first: float) -> float | None:
    """A hand-written loss is taken for a cross-entropy if it begins as one over the outputs."""
    shape = history.shape(_head(history))
    entropy = _at_equal_odds(shape)
    return entropy if shape and abs(first - entropy) < _NEAR * entropy else None


def _head(history: History) -> str:
    """Where a run has no output, as a graph's, its last layer stands for it."""
    return OUTPUT if ends(history, OUTPUT) else next(iter(layers(history)[-1:]), OUTPUT)


def _from_shapes(history: History, target: Series, first: float) -> float | None:
    """A constant guess's loss, for a loss whose classes are not recorded."""
    shape, output = history.shape(head := _head(history)), history.series(head, "activation")
    if not shape or output is None:
        return None
    entropy = _at_equal_odds(shape)
    if target.count[0] != output.count[0]:
        return entropy if target.count[0] * shape[-1] == output.count[0] else None
    variance = float(np.mean(target.std**2) + np.var(target.mean))
    if not np.allclose(target.norm**2, target.count - target.zeros):
        # A squared error begins near the targets' mean square.
        return variance if variance and 0.5 < first / target.rms[0] ** 2 < 4 else None
    # Labels of 0 and 1 are one-hot or independent, under a cross-entropy or a squared error. The
    # first loss tells which, unless the outputs vary as a trained model's do.
    guesses = [entropy, math.log(2)]
    if output.std[0] ** 2 < variance / 2:
        guesses.append(variance)
    nearest = min(guesses, key=lambda guess: abs(first - guess))
    share = float(target.mean.mean())
    if nearest == math.log(2) and 0 < share < 1:  # rare labels are easier to guess
        return _binary_entropy(share)
    return nearest


def why_no_yardstick(history: History, losses: Curve) -> str | None:
    """Why a lower loss would not mean a better model here, if it would not."""
    if _has_rival(history, losses):
        return "optimizers that work against each other rightly have flat losses"
    if _has_moving_targets(history):
        return "the targets move, so the loss does not show progress"
    kinds = [history.facts.of(x, LossFacts) for x in ends(history, TARGET)]
    is_mean = bool(kinds) and all(each.loss_kind and not each.is_summed for each in kinds)
    signs = np.sign(losses.values)
    if not is_mean and np.count_nonzero(np.diff(signs)) > max(len(signs) / 20, 1):
        return "the loss keeps changing its sign, as a policy gradient's does"
    if _grows_with_its_batch(history, losses, is_mean):
        return "the loss grows with the length of an episode or a batch"
    return None


def _has_rival(history: History, losses: Curve) -> bool:
    """Whether another optimizer takes turns with this one, on a loss of its own."""
    for other in history.description.first_steps.keys() - {history.optimizer}:
        facts = history.optimizer_facts, history.facts.of(optimizer_key(other), OptimizerFacts)
        if all(each.alternates is not False for each in facts):
            wanted = {"kind": [SCALAR], "name": ["loss"], "step": losses.steps[:4].tolist()}
            theirs = history.reader.of(other).read(["value"], **wanted)["value"].to_pylist()
            if set(theirs) != set(losses.values[:4]):
                return True
    return False


def target_moments(history: History) -> tuple[Array, Array] | None:
    """The mean and deviation at each recorded step, of a regression's only target."""
    if moments := history.measures("moments").get(TARGET):
        return moments.values[:, 2], np.sqrt(moments.values[:, 3])
    target, kind = history.series(TARGET, "activation"), history.facts.of(TARGET, LossFacts)
    if target is None or kind.loss_kind not in ("distance", None):
        return None
    return target.mean[target.is_finite], target.std[target.is_finite]


def _has_moving_targets(history: History) -> bool:
    """Whether the targets' mean drifts, as a value function's does."""
    if (found := target_moments(history)) is None or (part := len(found[0]) // 4) < 2:
        return False
    means, deviations = found
    spread = math.sqrt(np.mean(deviations[:part] ** 2) + np.mean(np.diff(means[:part]) ** 2) / 2)
    return bool(abs(means[-part:].mean() - means[:part].mean()) > _DRIFT * spread > 0)


def _grows_with_its_batch(history: History, losses: Curve, is_mean: bool) -> bool:
    """Whether the loss follows the amount of input in a step.

    A model may be given an episode at once, or be called for each of its moves.
    """
    sizes = np.zeros(len(history.steps))
    for name in ends(history, INPUT) or layers(history)[:1]:
        if (given := history.series(name, "activation")) is not None:
            sizes[np.searchsorted(history.steps, given.steps)] += given.count
    known = np.isin(history.steps, losses.steps)
    if len(set(sizes[known])) < 4:  # an epoch's last batch is short too
        return False
    values = abs(losses.values[np.searchsorted(losses.steps, history.steps[known])])
    return bool(np.corrcoef(sizes[known], values)[0, 1] > (0.8 if is_mean else 0.3))


def trained_kernels(history: History) -> list[str]:
    """The matrices that begin with outliers, which training makes and no initialiser does."""
    found = []
    for name in matrices(history):
        weight = history[name, "weight"].where(slice(1))
        deviations = math.sqrt(2 * math.log(max(weight.count[0], 1))) + _OUTLIER
        largest = max(weight.max[0] - weight.mean[0], weight.mean[0] - weight.min[0])
        if weight.count[0] >= _FEWEST_ELEMENTS and largest > deviations * weight.std[0] > 0:
            found.append(name)
    return found


def has_trained_weights(history: History) -> bool:
    """Whether it resumes, or many of its layers are frozen or show earlier training."""
    if history.description.first_steps[history.optimizer] > 0:
        return True
    wiring = Wiring(history)
    plain = [x for x in wiring.names if wiring.role(x) in ("product", "convolution")]
    plain = [x for x in plain if history.layer(x).is_library and not set(x) & set("#:")]
    frozen = [x for x in plain if not wiring.kernels(x) and not history.facts.framework.records_ops]
    trained = trained_kernels(history)
    return len(frozen) > _MANY * len(plain) or len(trained) > _MANY * len(matrices(history))
