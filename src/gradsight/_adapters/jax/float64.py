"""What `check` is given of a step: its weights, its loss and its gradients, also in float64."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from jax.extend.core import Literal

from gradsight._capture.events import WeightUpdate
from gradsight._core.errors import GradsightError
from gradsight._core.ops import Op, OpGraph, Spec, Term, Weight
from gradsight._core.tensors import Array, dense
from . import compat
from .backward import Differentiation
from .harvest import CALLS
from .journal import Call
from .marks import MARK, results

LOSS = "loss"
_DTYPES = "new_dtype", "dtype", "preferred_element_type"


def op_graph(weights: Sequence[WeightUpdate], own: Differentiation | None) -> OpGraph:
    """One op stands for all that lies between the weights and the loss."""
    values: dict[str, Array] = {}
    held: dict[str, Weight] = {}
    ops: dict[str, Op] = {}
    terms: dict[str, tuple[Term, ...]] = {}
    for each in weights:
        name = each.weight.name
        values[name] = np.array(dense(each.before))
        if each.gradient is not None:
            values[f"{name}:grad"] = np.array(dense(each.gradient))
            terms[name] = (Term(f"{name}:grad"),)
        ops[name] = Op(name, "weight", "weight", (), [name])
        held[name] = Weight(name, is_held=True, applied=terms.get(name, ()))
        held[name].is_restricted = bool(each.weight.facts.restricted)
    gradients = [f"{name}:grad" for name in terms]
    ops[LOSS] = Op(LOSS, "differentiated", "call", list(held), [LOSS])
    ops["backward"] = Op("backward", "transposed", "call", [LOSS], gradients, is_backward=True)
    values[LOSS] = np.array(own.loss if own else 0.0)
    specs = {name: Spec(each.shape, "float32") for name, each in values.items()}
    return OpGraph(
        ops, specs, [LOSS], held, lambda *_: True, partial(_in_float64, own), values, terms
    )


@contextmanager
def _in_float64(own: Differentiation | None, ops: OpGraph) -> Iterator["_Step"]:
    if own is None or not isinstance(own.origin, Call) or len(ops.weights) != len(own.note.shapes):
        raise GradsightError("on JAX it takes a jitted step with one backward pass, outside vmap")
    yield _Step(own, own.origin, ops)


class _Ended(Exception):
    """Holds the loss and the gradients."""


class _Step:
    """Runs the step's jaxpr, its own backward ops included, with each float as a float64."""

    stopping: Sequence[str] = ()

    def __init__(self, own: Differentiation, call: Call, ops: OpGraph) -> None:
        self._note, self._jaxpr = own.note, call.program.jaxpr
        self._args = list(map(jnp.asarray, call.arguments()))  # as jit narrows NumPy's 64 bits
        self._weights = {name: ops.values[name] for name in ops.weights}
        self._stopped: list[Any] = []  # what each stop_gradient gave where the gradient was taken
        self.coarse: Sequence[str] = ()

    def evaluate(self, wanted: Sequence[str], given: Mapping[str, Array]) -> dict[str, Array]:
        found = {x: np.asarray(given.get(x, own), np.float64) for x, own in self._weights.items()}
        if LOSS in given or set(wanted) <= found.keys():
            return found | dict(given)
        self._given, self._has_begun = list(found.values()), False
        is_base = wanted != [LOSS]
        self._held = None if is_base else iter(self._stopped)
        self._stopped = [] if is_base else self._stopped
        try:
            with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
                self._run(self._jaxpr.jaxpr, self._jaxpr.consts, self._args)
        except _Ended as ended:
            names = [LOSS, *(f"{name}:grad" for name in self._weights)]
            return found | dict(zip(names, map(np.asarray, ended.args), strict=True))
        raise GradsightError("its backward pass lies inside a loop or a branch")

    def _run(self, jaxpr: Any, constants: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        given = map(_widened, [*constants, *args])
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [
                _widened(jnp.asarray(x.val, x.aval.dtype)) if isinstance(x, Literal) else known[x]
                for x in atoms
            ]

        for equation in jaxpr.eqns:
            values, params = read(equation.invars), equation.params
            if equation.primitive is MARK and params["note"] is self._note:
                if params["what"] == "end":
                    raise _Ended(*values)
                known.update(zip(equation.invars, map(jnp.asarray, self._given), strict=True))
                self._has_begun = True
            known.update(zip(equation.outvars, self._apply(equation, values), strict=True))
        return read(jaxpr.outvars)

    def _apply(self, equation: Any, values: list[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if equation.primitive is MARK:
            return results(params["what"], values)
        if name == "stop_gradient":
            self._stopped += values if self._held is None else ()
            return values if self._held is None else [next(self._held)]
        if name in (*CALLS, "custom_jvp_call", "custom_vjp_call"):
            return self._run(*compat.body_of(equation), values)
        if name == "scan":
            return self._scan(equation, values)
        if any(key.endswith(("jaxpr", "branches")) for key in params) or "bitcast" in name:
            return self._as_it_was(equation, values)
        wider = {x: np.dtype(float) for x in _DTYPES if _is_narrow(params.get(x))}
        return list(map(_widened, compat.bind(equation, values, **wider)))

    def _as_it_was(self, equation: Any, values: list[Any]) -> list[Any]:
        """Run an op that has no float64 form here, and note that the loss is then coarse."""
        if equation.primitive.name == "scatter-add" and compat.is_float(values[0]):
            options = {x: y for x, y in equation.params.items() if not x.startswith("update_")}
            return [jax.lax.scatter_add(*values, **options)]
        if self._has_begun and any(map(compat.is_float, values)):
            self.coarse = [LOSS]
        pairs = zip(values, equation.invars, strict=True)
        narrow = [x.astype(y.aval.dtype) if compat.is_float(x) else x for x, y in pairs]
        return list(map(_widened, compat.bind(equation, narrow)))

    def _scan(self, equation: Any, values: list[Any]) -> list[Any]:
        params, rows = equation.params, {}
        first, end = params["num_consts"], params["num_consts"] + params["num_carry"]
        carry = values[first:end]
        for turn in range(params["length"])[:: -1 if params["reverse"] else 1]:
            slices = [each[turn] for each in values[end:]]
            outputs = self._run(*compat.body_of(equation), [*values[:first], *carry, *slices])
            carry, rows[turn] = outputs[: len(carry)], outputs[len(carry) :]
        return [*carry, *map(jnp.stack, zip(*(rows[x] for x in sorted(rows)), strict=True))]


def _is_narrow(dtype: Any) -> bool:
    return dtype is not None and jax.dtypes.issubdtype(dtype, jnp.floating)


def _widened(value: Any) -> Any:
    is_real = isinstance(value, float) or _is_narrow(getattr(value, "dtype", None))
    return jnp.asarray(value, jnp.float64) if is_real else value
