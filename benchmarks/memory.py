"""What watching costs in memory.

    python benchmarks/memory.py [gpt2] [length] [--steps N]

gpt2: how far a recorded step's peak lies above a bare step's, for GPT-2 with random weights.
length: the memory in use along a run of a small model that records every step.

It reads the peak from /proc, so it needs Linux.
"""

import argparse
import ctypes
import gc
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import gradsight as gs

M_MMAP_THRESHOLD = -3


def megabytes(field: str) -> float:
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def peak_during(work: Callable[[], object]) -> float:
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # starts this process's peak anew
    work()
    return megabytes("VmHWM")


def step_of(model: Any, loss: Callable[[], Any]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def gpt2(folder: str) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    model, tokens = GPT2LMHeadModel(GPT2Config()), torch.randint(50257, (1, 128))
    step = step_of(model, lambda: model(tokens, labels=tokens, use_cache=False).loss)
    weights = sum(weight.nbytes for weight in model.parameters()) / 1e6
    step()  # makes the optimizer's state
    bare = peak_during(step)
    with gs.watch(model, dir=folder, every=1) as watcher:
        recorded = max(peak_during(lambda: (step(), watcher.flush())) for _ in range(2))
    print(f"GPT-2, {weights:.0f} MB of weights, AdamW, 128 tokens")
    print(f"  peak of a bare step      {bare:6.0f} MB")
    print(f"  peak of a recorded step  {recorded:6.0f} MB, {recorded - bare:+.0f}", flush=True)


def length(folder: str, steps: int) -> None:
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    step = step_of(model, lambda: model(torch.randn(16, 32)).square().mean())
    print("A small model, every=1")
    with gs.watch(model, dir=folder, every=1) as watcher:
        for tenth in range(1, 11):
            peak = peak_during(lambda: ([step() for _ in range(steps // 10)], watcher.flush()))
            done, now = tenth * (steps // 10), megabytes("VmRSS")
            print(f"  after {done:7,} steps {now:6.0f} MB, with a peak of {peak:.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help="gpt2, length")
    parser.add_argument("--steps", type=int, default=20_000, help="the length of the long run")
    options = parser.parse_args()
    parts = {"length": lambda folder: length(folder, options.steps), "gpt2": gpt2}
    if unknown := [name for name in options.parts if name not in parts]:
        parser.error(f"no part is called {unknown[0]!r}. Choose from {', '.join(parts)}.")
    # Freed tensors go straight back to the system, so that a peak counts only what is in use.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder)


if __name__ == "__main__":
    main()
