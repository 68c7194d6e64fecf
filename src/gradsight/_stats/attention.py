"""How sharp each head's attention is, from a bounded sample of its queries."""

import numpy as np

from gradsight._core.measures import Measures
from gradsight._core.tensors import Array

_LOGITS, _FEWEST_QUERIES = 2**16, 8  # in a sample
_MASKED = -1e4  # the mildest number that is added as a mask
_NEGLIGIBLE = -60  # below the largest logit. Lower ones would make slow, subnormal numbers


def sample_of(examples: int, heads: int, queries: int, keys: int) -> tuple[slice, slice]:
    """The examples and the queries to look at. The last query, which sees most keys, is one."""
    rows = max(_LOGITS // (heads * keys), _FEWEST_QUERIES)
    stride = -(-queries // min(rows, queries))
    return slice(max(rows // queries, 1)), slice((queries - 1) % stride, queries, stride)


def of_heads(logits: Array, queries: slice, is_causal: bool = False) -> Measures:
    """`logits` are (examples, heads, these queries, keys), with any other mask applied."""
    is_later = np.arange(logits.shape[-1]) > np.arange(queries.stop)[queries, None]
    if is_causal:
        logits = np.where(is_later, -np.inf, logits)
    with np.errstate(all="ignore"):
        tops = logits.max(axis=-1)
        is_padding = tops <= _MASKED
        gaps = np.maximum(logits - tops[..., None], _NEGLIGIBLE)
        totals = (odds := np.exp(gaps)).sum(axis=-1)

        def mean(values: Array) -> Array:
            return np.asarray(
                np.where(is_padding, 0, values).sum((0, 2)) / (~is_padding).sum((0, 2))
            )

        lookahead = mean(np.einsum("ehqk,qk->ehq", odds, is_later.astype(odds.dtype)) / totals)
        return {
            "max_logit": tops.max(axis=(0, 2)),
            "entropy": mean(np.log(totals) - np.einsum("...k,...k", odds, gaps) / totals),
            "lookahead": lookahead if queries.stop == logits.shape[-1] else lookahead * np.nan,
        }
