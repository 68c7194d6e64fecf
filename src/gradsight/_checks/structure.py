"""The rules on how a model is put together."""

from gradsight._checks import heads, inputs, linearity, mixing
from gradsight._checks.case import Rule
from gradsight._core.findings import Code

RULES: dict[Code, Rule] = {
    "shape-broadcast": heads.shape_broadcast,
    "output-loss-mismatch": heads.output_loss_mismatch,
    "unused-input": inputs.unused_input,
    "batch-mixing": mixing.batch_mixing,
    "unscaled-inputs": inputs.unscaled_inputs,
    "linear-stack": linearity.linear_stack,
}
