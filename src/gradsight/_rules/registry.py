"""What a rule is, and all that a rule's file needs to import. To make one is to register it."""

import pkgutil
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

import numpy as np

from gradsight._core.errors import GradsightError, nearest
from gradsight._core.findings import Finding, Severity
from .evidence.run.history import History
from .evidence.step.case import Case

__all__ = ["CannotJudge", "Case", "Finding", "Findings", "History", "Rule", "Severity"]

# Kinds of symptom. What explains one kind also explains those before it.
SYMPTOMS = ("any", "fading", "stuck", "runaway")

Findings = Iterable[Finding]
Judge = Callable[[Any], Findings]


class CannotJudge(GradsightError):
    """A rule raises it with what it lacks, and is listed as unchecked for that reason."""


@dataclass
class Form:
    """One way to find a rule's fault. Forms run by `order`, so that causes come first."""

    rule: "Rule"
    judge: Judge
    order: float
    despite_non_finite: bool = False  # it may be why a step is not finite, so it is still run
    caused_by: Collection[str] = ()  # the codes of errors that take in what it finds

    def apply(self, subject: Case | History) -> list[Finding]:
        """Its findings. A form that fails is listed as unchecked, and the others go on."""
        found: list[Finding] = []
        try:
            with np.errstate(all="ignore"):  # faulty training overflows in our sums too
                found.extend(self.judge(subject))
        except GradsightError as error:
            subject.skip(self.rule.code, str(error))
        except Exception as error:  # noqa: BLE001
            why = f"the rule failed ({type(error).__name__}: {error}). Please report this."
            subject.skip(self.rule.code, why)
        return found


@dataclass
class Rule:
    """One code of finding. In a run's report, a cause takes in the symptoms that it explains."""

    code: str
    symptom: Literal["any", "fading", "stuck", "runaway"] | None = None
    explains: Collection[str] = ()  # codes, and kinds of symptom
    is_damage: bool = False  # if it comes after a note that explains it, that cause did harm
    misleads: bool = False  # as a symptom it would point away from the cause, so it is not named
    without_loss: str | None = None  # what it cannot tell of a step whose loss was not found
    names_an_argument: bool = False  # which need only serve one of a step's optimizers
    # Picks the findings that nothing in the model can have caused.
    comes_first: Callable[[Finding], bool] = lambda _: False
    for_step: list[Form] = field(default_factory=list)
    for_run: list[Form] = field(default_factory=list)

    def __post_init__(self) -> None:
        RULES[self.code] = self

    def on_step(self, order: float, **options: Any) -> Callable[[Judge], Judge]:
        """Decorates a function from a `Case` to findings, for `check`."""
        return self._adding(self.for_step, order, **options)

    def on_run(self, order: float) -> Callable[[Judge], Judge]:
        """Decorates a function from a `History` to findings, for `diagnose`."""
        return self._adding(self.for_run, order)

    def finding(self, *parts: Any, **where: Any) -> Finding:
        """One of this code, from a `Finding`'s other fields."""
        return Finding(self.code, *parts, **where)

    def is_explained_by(self, cause: "Rule") -> bool:
        kinds = SYMPTOMS[SYMPTOMS.index(self.symptom) :] if self.symptom else ()
        return not {self.code, *kinds}.isdisjoint(cause.explains)

    def _adding(self, forms: list[Form], order: float, **options: Any) -> Callable[[Judge], Judge]:
        def add(judge: Judge) -> Judge:
            forms.append(Form(self, judge, order, **options))
            return judge

        return add


RULES: dict[str, Rule] = {}


def all_rules() -> dict[str, Rule]:
    codes = import_module(f"{__package__}.codes")
    for module in pkgutil.iter_modules(codes.__path__, f"{codes.__name__}."):
        import_module(module.name)
    return RULES


def in_order(forms: Callable[[Rule], list[Form]], ignore: Collection[str]) -> list[Form]:
    chosen = (form for rule in all_rules().values() for form in forms(rule))
    return sorted((x for x in chosen if x.rule.code not in ignore), key=lambda form: form.order)


def as_codes(codes: str | Iterable[str]) -> set[str]:
    """The codes given as `ignore=`."""
    chosen = {codes} if isinstance(codes, str) else set(codes)
    if unknown := chosen.difference(all_rules()):
        code = next(iter(unknown))
        raise GradsightError(f"ignore=: {code!r} is not a code. {nearest(str(code), RULES)}")
    return chosen
