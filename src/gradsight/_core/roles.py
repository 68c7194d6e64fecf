"""What an op or a layer does, in words that are the same for every framework."""

from typing import Literal

Role = Literal[
    "weight",  # a trainable variable. The op, its one output and the weight share a name
    "input",  # an argument of the step, a fed tensor, or a batch from an iterator
    "constant",  # any other value from outside, such as a frozen variable
    "random",
    "copy",  # the first input again: read, cast, reshaped, transposed or broadcast
    "move",  # elements picked or joined: slices, concatenation, padding
    "lookup",  # rows of the first input, chosen by the second
    "shape",  # depends on the input's shape and not on its values
    "stop",  # a copy that is meant to pass no gradient
    "step",  # constant in pieces: round, sign, argmax, a comparison
    "select",  # a condition, then two branches
    "add",
    "subtract",
    "multiply",
    "divide",
    "negate",
    "square",
    "squared_difference",
    "root",  # a square root or its reciprocal
    "exp",
    "log",
    "log1p",
    "clip",  # maximum, minimum, or both
    "sum",  # over some axes, as is "mean"
    "mean",
    "product",  # of matrices
    "convolution",
    "relu",
    "sigmoid",
    "tanh",
    "softplus",
    "softmax",
    "log_softmax",
    "softmax_loss",  # cross-entropy of logits, then labels as distributions
    "sparse_softmax_loss",  # the same with labels as class numbers
    "sigmoid_loss",  # binary cross-entropy of logits, then labels
    "binary_loss",  # the same of probabilities
    "likelihood_loss",  # picks from log-probabilities by class numbers
    "batch_norm",  # fused. Outputs 1 and 2 are the batch's statistics
    "custom",  # hands on a function's results, and has that function's own gradient
    "call",  # a loop, a branch or a function whose inside is not listed
    "write",  # changes a variable
    "other",
]

# A layer that does one op's work has that op's role: a dense layer is a "product".
LayerRole = Literal[
    Role,
    "activation",
    "attention",
    "dropout",
    "normalization",
    "recurrent",
    "rescaling",
    "separable",
]
