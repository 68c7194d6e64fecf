"""These tests need Triton. `make gpu` runs them on a GPU, and `make triton` in its interpreter."""

import os

import pytest
import torch

from gradsight._adapters.torch.tensors import device, fused


@pytest.fixture(autouse=True)
def where(monkeypatch):
    """The device to put tensors on."""
    monkeypatch.setattr(fused, "_failures", [])
    if os.environ.get("TRITON_INTERPRET") != "1":
        assert torch.cuda.is_available(), "There is no GPU. `make triton` needs none."
        return "cuda"
    monkeypatch.setattr(fused, "DEVICES", {"cpu"})
    monkeypatch.setattr(device, "CPU_IS_HOST", False)
    return "cpu"


@pytest.fixture
def launches(monkeypatch):
    """The number of tensors in each pair of launches, without those of the self-check."""
    seen, real, check = [], fused.run_kernels, fused._check

    def unseen_check(*args):
        before = len(seen)
        check(*args)
        del seen[before:]

    monkeypatch.setattr(fused, "run_kernels", lambda *x: seen.append(len(x[-1])) or real(*x))
    monkeypatch.setattr(fused, "_check", unseen_check)
    return seen
