"""The work that a recorded step gives a GPU, counted with no GPU.

    python benchmarks/device_work.py

A Llama of 1.1 billion weights in bfloat16 takes 4 x 2,048 tokens on meta tensors, which have a
shape and no values. Each op that gradsight adds counts as a launch, and as its tensors' bytes.
"""

import tempfile
import warnings
from collections import Counter
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig, LlamaForCausalLM

import gradsight as gs
from gradsight._adapters.torch import compat
from gradsight._adapters.torch.tensors import fused, transfer
from gradsight._core.guard import is_own_code

LLAMA = LlamaConfig(
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=22,
    num_attention_heads=32,
    num_key_value_heads=4,
    use_cache=False,
)
H100_BYTES_A_SECOND, H100_SECONDS_A_LAUNCH = 3e12, 5e-6


class Work(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self.counts["waits"] += is_own_code()
            return 1.0 if args[0].is_floating_point() else False
        result = op(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, result)) if torch.is_tensor(x) and x.is_meta]
        if is_own_code() and tensors and not op.is_view and "empty" not in op.__name__:
            if op.__name__.startswith("index."):  # it reads only what it picks
                tensors = [*tensors[1:], result]
            self.counts.update(launches=1, bytes=sum(each.nbytes for each in tensors))
        return result

    def run_kernels(self, variant: Any, _: Any, tables: Any, partials: Any, *results: Any) -> None:
        read = tables.elements * variant.dtype.itemsize * (1 + variant.is_change)
        written = 2 * partials.nbytes + sum(each.nbytes for each in results)
        self.counts.update(launches=2, bytes=read + written)

    def to_host(self, tensor: Any, wait: bool = True) -> Any:
        self.counts.update(copies=1, copied=tensor.nbytes)
        return torch.zeros_like(tensor, device="cpu")


def count(has_triton: bool) -> Counter[str]:
    """Of the third step, by which the watch has learnt the loop's habits."""
    with torch.device("meta"):
        model = LlamaForCausalLM(LLAMA).bfloat16()
        tokens = torch.zeros(4, 2048, dtype=torch.int64)
    optimizer, work = torch.optim.AdamW(model.parameters()), Work()
    stand_ins = {"_has_triton": lambda: has_triton, "_check": lambda *_: None}
    with (
        patch.multiple(fused, DEVICES={"meta"}, run_kernels=work.run_kernels, **stand_ins),
        patch.object(transfer, "to_host", work.to_host),
        patch.object(compat, "without_modes", lambda: compat._NOTHING),
        tempfile.TemporaryDirectory() as folder,
        gs.watch(model, dir=folder, every=1),
        work,
    ):
        for _ in range(3):
            work.counts.clear()
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        return work.counts.copy()  # before the watch closes


def main() -> None:
    warnings.simplefilter("error", gs.GradsightWarning)  # a tensor that was left out would flatter
    warnings.filterwarnings("ignore", ".* went non-finite")  # as our made-up results say
    for label, has_triton in (("Triton", True), ("plain ops", False)):
        work = count(has_triton)
        least = work["bytes"] / H100_BYTES_A_SECOND + work["launches"] * H100_SECONDS_A_LAUNCH
        print(
            f"{label:<10}{work['launches']:7,} launches, {work['bytes'] / 1e9:5,.0f} GB moved, "
            f"{work['copied'] / 1e6:.0f} MB to the host in {work['copies']} copy, "
            f"{work['waits']} other waits. At an H100's limits that is {least:.2f} s"
        )


if __name__ == "__main__":
    main()
