"""The rules on a model's structure and its neurons."""

from gradsight._core.findings import Code
from gradsight._diagnosis.broadcasts import shape_broadcast
from gradsight._diagnosis.drift import replica_drift
from gradsight._diagnosis.heads import output_loss_mismatch
from gradsight._diagnosis.history import Rule
from gradsight._diagnosis.inputs import unscaled_inputs
from gradsight._diagnosis.linearity import linear_stack
from gradsight._diagnosis.neurons import dead_neurons, saturated_neurons
from gradsight._diagnosis.symmetry import identical_neurons
from gradsight._diagnosis.untrained import no_gradient, not_updated

RULES: dict[Code, Rule] = {
    "shape-broadcast": shape_broadcast,
    "output-loss-mismatch": output_loss_mismatch,
    "replica-drift": replica_drift,
    "identical-neurons": identical_neurons,
    "no-gradient": no_gradient,
    "not-updated": not_updated,
    "unscaled-inputs": unscaled_inputs,
    "linear-stack": linear_stack,
    "dead-neurons": dead_neurons,
    "saturated-neurons": saturated_neurons,
}
