"""How one framework differs from another, as data. Each adapter fills these in `framework.py`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Wording:
    """The parts of findings and warnings that name a framework's own functions.

    The defaults fit any framework. A phrase that begins with a comma is added to a sentence.
    """

    # In the fixes of findings.
    check_arguments: str = "train_step, *batch"
    learning_rate: str = "learning rate"
    penalty_factor: str = "the factor of the penalty in the loss"
    logit_loss: str = "a loss that takes logits"
    squeeze: str = "a squeeze of the prediction's last axis"
    leaky_activation: str = "a leaky relu"
    he_initializer: str = "with a deviation of sqrt(2 / inputs)"
    clip_gradients: str = "clip the gradients' global norm"
    gradient_breaks: str = "an op with no gradient"
    escaped_form: str = "a NumPy array"
    or_maximize: str = ""
    with_more_epochs: str = ""
    as_early_stopping_does: str = ""
    as_rescaling_does: str = ""
    add_activation: str = "Put an activation, such as relu, after each but the last of them."
    initialise_at_random: str = "Draw them with a deviation of about 1 / sqrt(inputs)."
    zero_gradients: str = "Set the accumulated gradients to zero after each update."
    hand_over_weights: str = "Give the optimizer every weight that is meant to train."
    hand_over_gradient: str = "See that gradients and weights are paired in order."
    pick_rows: str = "Pick those rows from the weight's gradient."
    sync_replicas: str = "Average the gradients over the ranks before each update."
    training_mode: str = "Run the model in training mode when you train it."
    causal_mask: str = "Give every self-attention layer a causal mask."
    keep_float32: str = "Keep the weights in float32, and compute in half precision."
    match_loss_scale: str = "Divide the gradients by the scale that the loss was multiplied by."
    remove_stop: str = (
        "Remove the stop_gradient or detach. If it is meant, do not train what lies before."
    )
    # In the warnings of what was not recorded.
    hidden_layers: str = "Call the layer directly, or leave it out with exclude=."
    unseen_pass: str = "Call watch before the forward pass."
    unused_tap: str = "Call gs.tap on the way to the loss."


@dataclass(frozen=True)
class Framework:
    """`name` is stored with a run, so that its adapter's table can be found again."""

    name: str = ""
    wording: Wording = Wording()
    micro_batch_losses: Literal["sum", "mean"] = "mean"  # how they make a step's loss
    records_ops: bool = False  # its activations are single ops, those of the loss included
    captures_ops: bool = True  # if not, its op graph has only weights, loss and gradients
    counts_optimizers: bool = True  # if not, an optimizer is unknown until it steps
    unrecorded_faults: tuple[str, ...] = ()  # codes whose evidence its runs never have
    needs_tape: bool = True  # only work inside a tape's block can be differentiated
    sees_leftovers: bool = False  # it records `leftover_gradient` where gradients are not zeroed
