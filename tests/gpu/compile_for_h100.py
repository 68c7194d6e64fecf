"""Launches the kernels as training would, but stops at their machine code. It needs no GPU."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from gradsight._adapters.torch.tensors import fused

run = triton.JITFunction.run


def build(kernel, *args, warmup, **options):
    built = run(kernel, *args, warmup=True, **options)
    assert built.asm["cubin"]
    print(built.name + (", with wide loads" if "ld.global.v4" in built.asm["ptx"] else ""))


triton.JITFunction.run = build
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
for shape, dtype, is_change in [
    ((4, 256, 1), torch.bfloat16, False),
    ((1, 1, 4096), torch.float32, True),
    ((4, 2, 64), torch.float16, False),
    ((4, 131, 1), torch.bfloat16, False),
]:
    tensor = torch.ones(shape, dtype=dtype)
    fused._launch([fused._Order(tensor, tensor if is_change else None, 1, print)])
