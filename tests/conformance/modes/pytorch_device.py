"""PyTorch loops whose CPU tensors are treated as an accelerator's."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

from gradsight._adapters.torch.tensors import device
from gradsight._stats import tallies
from tests.conformance.modes import pytorch  # noqa: F401  # registers the modes to reuse
from tests.conformance.registry import MODES


def as_on_a_device(train, watch):
    # The reference's tensors are small enough to be copied whole, which would test little.
    with patch.object(device, "CPU_IS_HOST", False), patch.object(tallies, "SMALL", 0):
        return train(watch)


for name in ("torch-accumulation", "torch-grad-scaler"):
    MODES[f"{name}-on-device"] = replace(
        MODES[name], train=partial(as_on_a_device, MODES[name].train)
    )
