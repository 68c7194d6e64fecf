"""This rank's part of a distributed tensor. Nothing here talks to another rank."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from gradsight._core.errors import GradsightError
from gradsight._core.facts import ShardFacts

PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


def rank_and_world_size() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def may_be_used() -> bool:
    return "torch.distributed.tensor" in sys.modules


def is_distributed(tensor: object) -> bool:
    if type(tensor) in PLAIN_TYPES:
        return False
    # To import it takes seconds, and a program that has not done so has no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def local(tensor: Any) -> torch.Tensor:
    """What this rank holds. Any op on the DTensor itself might be a collective."""
    if type(tensor) in PLAIN_TYPES:
        return tensor
    if is_distributed(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    # A collective that training has begun may still be filling it.
    return tensor.trigger_wait() if hasattr(type(tensor), "trigger_wait") else tensor


def is_partial(tensor: Any) -> bool:
    """Whether this rank holds a term of a sum, which says nothing of the tensor's values."""
    return is_distributed(tensor) and any(each.is_partial() for each in tensor.placements)


def readable(tensor: Any) -> torch.Tensor:
    if is_partial(tensor):
        raise GradsightError(
            "a DTensor with a Partial placement is not recorded, since to add up its terms would "
            "take a collective. Leave it out with exclude=."
        )
    return local(tensor)


def shares(weights: Sequence[Any]) -> list[float]:
    """What each weight counts for on this rank, so that the ranks' squares add up to the whole."""
    if not (may_be_used() and any(map(is_distributed, weights))):
        return [1.0] * len(weights)
    found = (facts(each) if is_distributed(each) else None for each in weights)
    return [((x and x.shards) or 1) / torch.distributed.get_world_size() for x in found]


def tensor_parallel_place(weight: Any) -> list[int] | None:
    """The first rank of those that share a call of this weight's module, and their number."""
    if not is_distributed(weight) or weight.device_mesh.size() == 1:
        return None
    return [int(weight.device_mesh.mesh.min()), weight.device_mesh.size()]


def splits_neurons(module: Any, weight: Any, output: Any, widths: set[int]) -> bool:
    """Whether this rank has only some of the output's neurons.

    `widths` has those of the split outputs since a column-wise layer. A row-wise one clears it.
    """
    if output.ndim == 0:
        return False
    width = local(output).shape[-1]
    if is_distributed(output):
        is_split = bool(width < output.shape[-1])
    elif is_distributed(weight) and isinstance(module, torch.nn.Linear | torch.nn.Embedding):
        axis = 1 if isinstance(module, torch.nn.Embedding) else 0
        is_split = width < weight.shape[axis]
    else:
        return width in widths
    if is_split:
        widths.add(width)
    else:
        widths.clear()
    return is_split


def facts(weight: Any) -> ShardFacts | None:
    """How a distributed weight is sharded. None if every rank has all of it."""
    mesh = weight.device_mesh
    cuts = [(n, each) for n, each in enumerate(weight.placements) if not each.is_replicate()]
    shards = math.prod(mesh.size(n) for n, _ in cuts)
    if shards == 1:
        return None
    shard = 0
    for n, _ in cuts:
        shard = shard * mesh.size(n) + mesh.get_local_rank(n)
    is_plain = len(cuts) == 1 and type(cuts[0][1]).__name__ == "Shard"
    return ShardFacts(
        True, shard, shards, cuts[0][1].dim if is_plain else None, tuple(weight.shape)
    )
