"""Every private TensorFlow name that is used on single ops."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from gradsight._core.errors import GradsightError

try:
    from tensorflow.python.framework import op_def_library, op_def_registry

    op_definition = op_def_registry.get
    _attr_value = op_def_library.value_to_attr_value
except (ImportError, AttributeError) as error:
    raise GradsightError(
        f"TensorFlow {tf.__version__} lacks something that gradsight needs ({error}). "
        "It is tested with TensorFlow 2.22."
    ) from error


def attr_values(op_type: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes as a NodeDef holds them, from those of an eager op or of `op.get_attr`."""
    return {
        formal.name: _attr_value(attributes[formal.name], formal.type, formal.name)
        for formal in op_definition(op_type).attr
        if attributes.get(formal.name) is not None
    }
