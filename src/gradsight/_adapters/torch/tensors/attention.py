"""A sample of attention's logits, made again from its queries and keys where it is fused."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from gradsight._core.measures import Measures
from gradsight._stats.attention import of_heads, sample_of
from . import device
from .values import copy_of

Read = Callable[[], Measures] | None

_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)


def of_scores(scores: Any) -> Read:
    scores = _by_head(scores)
    examples, queries = sample_of(*scores.shape)
    return _reader(scores[examples, :, queries], queries)


def of_fused(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Read:
    """With the arguments of `scaled_dot_product_attention`."""
    if not (attn_mask is None or type(attn_mask) in (torch.Tensor, torch.nn.Parameter)):
        return None
    shape = *query.shape[:-1], key.shape[-2]
    query, key = _by_head(query), _by_head(key)
    examples, queries = sample_of(len(query), query.shape[1], *shape[-2:])
    key = key[examples].float().repeat_interleave(max(query.shape[1] // key.shape[1], 1), 1)
    logits = query[examples, :, queries].float() @ key.mT
    logits *= query.shape[-1] ** -0.5 if scale is None else scale
    if attn_mask is not None:
        mask = _by_head(attn_mask.expand(shape))[examples, :, queries]
        logits += mask if mask.is_floating_point() else _additive_mask(~mask)
    return _reader(logits, queries, is_causal)


def of_multi_head(*args: Any, **kwargs: Any) -> Read:
    """With the arguments of `multi_head_attention_forward`, whose tensors have time first."""
    given = _MULTI_HEAD.bind(*args, **kwargs).arguments
    query, key, heads = given["query"], given["key"], given["num_heads"]
    if query.ndim != 3 or given["bias_k"] is not None or given["add_zero_attn"]:
        return None
    examples, queries = sample_of(query.shape[1], heads, len(query), len(key))
    kernels: Any = given.get("q_proj_weight"), given.get("k_proj_weight")
    if not given.get("use_separate_proj_weight"):
        kernels = given["in_proj_weight"].chunk(3)
    biases = (None, None) if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)

    def projected(x: Any, place: int) -> Any:
        x = x[:, examples].float() @ kernels[place].float().T
        x = x if biases[place] is None else x + biases[place]
        return x.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3)

    logits = (
        projected(query[queries], 0) @ projected(key, 1).mT / math.sqrt(query.shape[-1] / heads)
    )
    if (mask := given.get("attn_mask")) is not None:
        mask = mask.unflatten(0, (-1, heads))[examples] if mask.ndim == 3 else mask
        logits += _additive_mask(mask[..., queries, :])
    if (padding := given.get("key_padding_mask")) is not None:
        logits += _additive_mask(padding[examples, None, None])
    return _reader(logits, queries)


def _by_head(tensor: Any) -> Any:
    """As (examples, heads, rows, columns). With fewer axes there is one head."""
    return tensor.flatten(0, -4) if tensor.ndim > 3 else tensor.reshape(-1, 1, *tensor.shape[-2:])


def _additive_mask(hidden: Any) -> Any:
    return hidden if hidden.is_floating_point() else torch.where(hidden, -math.inf, 0.0)


def _reader(logits: Any, queries: slice, is_causal: bool = False) -> Read:
    read = copy_of(logits.float())
    if device.is_remote(logits):
        return lambda: of_heads(read(), queries, is_causal)
    return partial(dict, of_heads(read(), queries, is_causal))  # so that the sample is let go
