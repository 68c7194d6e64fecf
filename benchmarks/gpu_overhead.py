"""As overhead.py, for a GPT-2 of 124 million weights on a GPU. It needs only torch.

    python benchmarks/gpu_overhead.py

`--rehearse` runs a tiny one on the CPU, to try the script where there is no GPU.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import overhead
import torch
from overhead_models import Mark, TorchLoop
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.ln_1(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    def __init__(self, words: int, width: int, depth: int, length: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(words, width), nn.Embedding(length, width)
        self.h = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.ln_f, self.lm_head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return self.lm_head(self.ln_f(self.h(self.wte(tokens) + self.wpe(places))))


def gpt2(device: str, _: Any) -> tuple[Any, Any]:
    words, width, depth, length = (50304, 768, 12, 1024) if device == "cuda" else (256, 64, 2, 32)
    model = GPT2(words, width, depth, length).to(device)
    tokens, targets = torch.randint(words, (2, 16, length), device=device)

    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            return nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.ravel())

    return model, loss


class GPULoop(TorchLoop):
    def run(self, steps: int, on_start: Mark, on_end: Mark) -> None:
        def when_idle(mark: Mark) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            mark()

        super().run(steps, partial(when_idle, on_start), partial(when_idle, on_end))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, on the CPU")
    parser.set_defaults(peers=False, rounds=7, seconds=2.0)
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU. --rehearse needs none.")
    device = "cpu" if options.rehearse else "cuda"
    print("CPU" if options.rehearse else torch.cuda.get_device_name(), "with", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        overhead.measure("gpt2", partial(GPULoop, partial(gpt2, device)), Path(folder), options)


if __name__ == "__main__":
    main()
