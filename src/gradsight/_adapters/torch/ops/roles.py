"""The role of each aten op, and the order in which the rules expect its inputs."""

from collections.abc import Mapping
from typing import Any

from gradsight._core.roles import Role

_TYPES: dict[Role, str] = {
    "constant": "zeros ones full empty empty_strided arange linspace eye scalar_tensor lift_fresh",
    "random": "rand randn randint randperm rand_like randn_like randint_like bernoulli normal "
    "uniform exponential geometric cauchy log_normal random multinomial poisson binomial "
    "_standard_gamma _sample_dirichlet",
    "copy": "view _unsafe_view _reshape_alias alias clone copy _to_copy t transpose permute "
    "squeeze unsqueeze expand",
    "move": "slice select split split_with_sizes unsafe_split unbind cat stack constant_pad_nd "
    "repeat flip roll as_strided",
    "lookup": "embedding _embedding_bag index index_select gather take",
    "shape": "zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty "
    "new_empty_strided",
    "stop": "detach",
    "step": "round floor ceil trunc sign sgn floor_divide argmax argmin bucketize heaviside "
    "eq ne gt ge lt le",
    "select": "where masked_fill",
    "add": "add",
    "subtract": "sub rsub",
    "multiply": "mul",
    "divide": "div reciprocal",
    "negate": "neg",
    "squared_difference": "mse_loss smooth_l1_loss huber_loss",
    "root": "sqrt rsqrt",
    "exp": "exp",
    "log": "log log2 log10",
    "log1p": "log1p",
    "clip": "clamp clamp_min clamp_max maximum minimum hardtanh",
    "sum": "sum",
    "mean": "mean",
    "product": "mm bmm mv dot addmm addmv baddbmm",
    "convolution": "convolution",
    "relu": "relu",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
    "softplus": "softplus",
    "softmax": "_softmax _safe_softmax",
    "log_softmax": "_log_softmax",
    "likelihood_loss": "nll_loss_forward nll_loss2d_forward",
    "binary_loss": "binary_cross_entropy",
    "sigmoid_loss": "binary_cross_entropy_with_logits",
    "batch_norm": "native_batch_norm _native_batch_norm_legit cudnn_batch_norm",
}
_ROLES = {op_type: role for role, types in _TYPES.items() for op_type in types.split()}
_POWERS: dict[float, Role] = {2: "square", 0.5: "root", -0.5: "root"}
# Their first argument is the bias, the second branch, or what is taken away.
_FIRST_GOES_LAST = {"addmm", "addmv", "baddbmm", "masked_fill", "rsub"}
_OVERWRITING = {"copy", "fill", "zero", "_foreach_zero", "_foreach_copy"}


def role_of(op_type: str, arguments: Mapping[str, Any]) -> Role:
    """An in-place op has the role of its pure twin."""
    kind = op_type.removesuffix("_")
    if kind == "pow" and isinstance(exponent := arguments["exponent"], int | float):
        return _POWERS.get(exponent, "other")
    if kind == "div" and arguments.get("rounding_mode"):
        return "step"
    return _ROLES.get(kind, "other")


def in_rules_order(op_type: str, names: list[str]) -> list[str]:
    return [*names[1:], *names[:1]] if op_type.removesuffix("_") in _FIRST_GOES_LAST else names


def ignores_first(op_type: str, role: Role) -> bool:
    """Whether only the shape of its first argument matters."""
    is_draw = role == "random" and op_type.endswith(("_", "_like"))
    return is_draw or op_type.removesuffix("_") in _OVERWRITING
