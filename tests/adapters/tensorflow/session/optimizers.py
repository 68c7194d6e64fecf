"""Every kind of v1 optimizer, each as a function that makes a new one."""

from functools import partial

import tensorflow as tf

v1 = tf.compat.v1


class DenseOnly(v1.train.Optimizer):
    """Momentum with weight decay, and no rule for sparse gradients."""

    def __init__(self):
        super().__init__(False, "DenseOnly")

    def _create_slots(self, var_list):
        for variable in var_list:
            self._zeros_slot(variable, "speed", self._name)

    def _apply_dense(self, grad, var):
        speed = self.get_slot(var, "speed")
        new = 0.9 * speed + grad
        return tf.group(v1.assign(var, 0.95 * var - 0.1 * new), v1.assign(speed, new))

    _resource_apply_dense = _apply_dense


class OwnState(v1.train.Optimizer):
    """Adam with weight decay, whose moments are variables of its own and no slots."""

    def __init__(self, names_its_state=True):
        super().__init__(False, "OwnState")
        self._names_its_state, self._moments = names_its_state, {}

    def moments(self, variable):
        if (name := variable.op.name) not in self._moments:
            zeros = partial(tf.zeros, variable.shape)
            self._moments[name] = [
                v1.Variable(zeros, False, name=f"{name}/{k}" if self._names_its_state else k)
                for k in ("adam_m", "adam_v")
            ]
        return self._moments[name]

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        writes = []
        for gradient, variable in grads_and_vars:
            m, v = self.moments(variable)
            next_m, next_v = 0.9 * m + tf.multiply(0.1, gradient), 0.99 * v + tf.square(gradient)
            moved = variable - 0.1 * (next_m / (tf.sqrt(next_v) + 1e-3) + 0.1 * variable)
            writes += [variable.assign(moved), m.assign(next_m), v.assign(next_v)]
        if global_step is not None:
            writes.append(global_step.assign_add(1))
        return tf.group(*writes, name=name)


def loss_scaled(scale):
    return v1.mixed_precision.MixedPrecisionLossScaleOptimizer(v1.train.AdamOptimizer(0.1), scale)


_PENALTIES = {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.1}
_OPTIONS = {
    "AdagradDAOptimizer": lambda: {"global_step": tf.constant(3, tf.int64), **_PENALTIES},
    "FtrlOptimizer": _PENALTIES.copy,
    "MomentumOptimizer": lambda: {"momentum": 0.9, "use_nesterov": True},
    "ProximalAdagradOptimizer": _PENALTIES.copy,
    "ProximalGradientDescentOptimizer": _PENALTIES.copy,
    "RMSPropOptimizer": lambda: {"momentum": 0.9, "centered": True},
}
_NO_RULE = {"Optimizer", "SyncReplicasOptimizer"}  # the second needs a cluster


def _built_in(name):
    return getattr(v1.train, name)(0.1, **_OPTIONS.get(name, dict)())


OPTIMIZERS = {
    **{
        name.removesuffix("Optimizer"): partial(_built_in, name)
        for name in dir(v1.train)
        if name.endswith("Optimizer") and name not in _NO_RULE
    },
    "DenseOnly": DenseOnly,
    "OwnState": OwnState,
    "FixedScale": partial(loss_scaled, 8),
    "DynamicScale": partial(loss_scaled, "dynamic"),
}
