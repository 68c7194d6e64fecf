"""A layer's or an optimizer's settings, under names that all frameworks share."""

from collections.abc import Mapping
from typing import Any

# Each setting, with the attributes that frameworks and model libraries keep it in.
_ATTRIBUTES = {
    "epsilon": "eps epsilon variance_epsilon",
    "momentum": "momentum",
    "rate": "p rate",
    "kernel_size": "kernel_size pool_size",
    "stride": "stride strides",
    "padding": "padding",
    "padding_mode": "padding_mode",
    "dilation": "dilation dilation_rate",
    "groups": "groups",
    "negative_slope": "negative_slope",
    "approximate": "approximate",
    "axis": "dim axis",
    "ceil_mode": "ceil_mode",
    "count_include_pad": "count_include_pad",
    "batch_first": "batch_first",
    "training": "training",
    "beta_1": "beta_1",
    "beta_2": "beta_2",
    "rho": "rho",
    "nesterov": "nesterov",
    "amsgrad": "amsgrad",
    "weight_decay": "weight_decay",
}
_SETTINGS = {word: name for name, words in _ATTRIBUTES.items() for word in words.split()}
_PLAIN = (bool, int, float, str)


def settings_of(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The settings among the attributes, as JSON values. A size equal on all axes is one number."""
    found = {}
    for word in attributes.keys() & _SETTINGS.keys():
        value = attributes[word]
        if isinstance(value, tuple | list) and all(type(each) is int for each in value):
            found[_SETTINGS[word]] = value[0] if len(set(value)) == 1 else list(value)
        elif type(value) in _PLAIN:
            found[_SETTINGS[word]] = value
    return dict(sorted(found.items()))
