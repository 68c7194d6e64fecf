"""What whole commands cost on models of a real size.

    python benchmarks/real_size.py [PART...]

gpt2, lora: 24 Trainer steps, bare and under `gradsight run`: CPU time, memory, and the run's size.
check: `gradsight check` on that GPT-2 script, and on three steps that are large in other ways.
export: the HTML page of 300 modules and 10 steps.
first-step: a first step with no compiled kernels, over one with them.

It downloads GPT-2 and SmolLM2-135M, and needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
GRADSIGHT = "-m", "gradsight"
SMALL_PROGRAM = """
import sys, time, torch, gradsight as gs
from torch import nn
width, depth, steps = map(int, sys.argv[2:])
blocks = [(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(depth)]
model = nn.Sequential(*(module for block in blocks for module in block))
optimizer, start = torch.optim.Adam(model.parameters()), time.perf_counter()
with gs.watch(model, dir=sys.argv[1]):
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.randn(32, width)), torch.arange(32)).backward()
        optimizer.step()
print(time.perf_counter() - start)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float  # at its peak
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU, {self.gigabytes:.1f} GB"


def python(*args: object, **environment: str) -> Cost:
    command, start = [sys.executable, *map(str, args)], time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, env=os.environ | environment, **pipes) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}\n{output}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - start, cpu_seconds, usage.ru_maxrss * 1024 / 1e9, output)


def megabytes(*folders: Path) -> float:
    return sum(file.stat().st_size for folder in folders for file in folder.rglob("*.*")) / 1e6


def training(name: str, folder: Path) -> None:
    program, run = (HERE / "trainer_program.py", name, folder), folder / "run"
    before = python(*program)
    watched, after = python(*GRADSIGHT, "run", "--dir", run, *program), python(*program)
    print(f"{name}\n  bare      {before}\n  watched   {watched}\n  bare      {after}")
    print(f"  CPU time  {2 * watched.cpu_seconds / (before.cpu_seconds + after.cpu_seconds):.2f}")
    whole, wide = megabytes(run), megabytes(run / "neurons")
    print(f"  on disk   {whole / 24:.2f} MB a step, or {(whole - 2 * wide) / 24:.2f} without the")
    print(f"            wide neurons of the first and the latest, which take {wide:.1f} MB each")


def check(folder: Path) -> None:
    programs = {"gpt2": (HERE / "trainer_program.py", "gpt2", folder)}
    programs |= {x: (HERE / "check_programs.py", x) for x in ("lbfgs", "micro-batches", "modules")}
    for name, program in programs.items():
        report = json.loads((cost := python(*GRADSIGHT, "check", "--json", *program)).output)
        print(f"check {name}: {cost}, {len(report['findings'])} findings. Not checked:", flush=True)
        for line in report["unchecked"]:
            print(f"    {line[:150]}")


def export(folder: Path) -> None:
    python("-c", SMALL_PROGRAM, folder / "run", 64, 150, 10)
    print(
        "export:",
        python(*GRADSIGHT, "export", folder / "run", "--to", "html", "-o", folder / "a.html"),
    )


def first_step(folder: Path) -> None:
    for state in ("new", "kept"):
        cost = python("-c", SMALL_PROGRAM, folder / state, 256, 2, 1, NUMBA_CACHE_DIR=str(folder))
        print(f"first step, kernels {state}: {float(cost.output):.1f} s")


PARTS = {name: partial(training, name) for name in ("gpt2", "lora")}
PARTS |= {"check": check, "export": export, "first-step": first_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"no part is called {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    for name in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](Path(folder))


if __name__ == "__main__":
    main()
