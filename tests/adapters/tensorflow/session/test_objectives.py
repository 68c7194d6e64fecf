"""From a bare train op to its loss, variables, optimizer and counter."""

import pytest
import tensorflow as tf

from gradsight._adapters.tensorflow.graph.objectives import find_objectives
from tests.adapters.tensorflow.session.support import network, v1, weight

WEIGHTS = ["w1", "b1", "w2"]


def objective_of(train):
    root = getattr(train, "op", train)
    size = len(root.graph.get_operations())
    (objective,) = find_objectives([root])
    assert all(objective.weight_gradient(variable) for variable in objective.variables)
    assert len(root.graph.get_operations()) == size
    return objective


def names(objective):
    return [variable.name for variable in objective.variables]


def by_hand(loss):
    variables = v1.trainable_variables()
    pairs = zip(variables, tf.gradients(loss, variables), strict=True)
    return tf.group([v1.assign(v, v - 0.1 * g) for v, g in pairs])


def clipped(loss):
    optimizer = v1.train.MomentumOptimizer(0.1, 0.9)
    gradients, variables = zip(*optimizer.compute_gradients(loss), strict=True)
    return optimizer.apply_gradients(
        zip(tf.clip_by_global_norm(gradients, 0.01)[0], variables, strict=True)
    )


class Signum(v1.train.Optimizer):
    def __init__(self):
        super().__init__(False, "Signum")

    def _create_slots(self, variables):
        for variable in variables:
            self._zeros_slot(variable, "m", "Signum")

    def _apply_dense(self, gradient, variable):
        slot = self.get_slot(variable, "m")
        return variable.assign_sub(0.1 * tf.sign(slot.assign(0.9 * slot + gradient)))

    _resource_apply_dense = _apply_dense


def with_averages(loss):
    variables = v1.trainable_variables()
    with tf.control_dependencies([v1.train.AdamOptimizer().minimize(loss)]):
        return tf.train.ExponentialMovingAverage(0.9).apply(variables)


def renamed(loss):
    variables = v1.trainable_variables()
    with v1.name_scope("a/b"):
        pairs = zip(tf.gradients(loss, variables, name="back"), variables, strict=True)
        return v1.train.RMSPropOptimizer(0.1, name="mine").apply_gradients(pairs, name="go")


@pytest.mark.parametrize(
    ("build", "optimizer"),
    [
        (lambda loss: v1.train.AdamOptimizer().minimize(loss), "Adam"),
        (clipped, "Momentum"),
        (by_hand, "manual"),
        (lambda loss: Signum().minimize(loss), "Signum"),
        (with_averages, "Adam"),
        (renamed, "RMSProp"),
    ],
)
def test_forms_of_train_op(graph, build, optimizer):
    loss = network()[2]
    train = build(loss)
    graph.finalize()
    objective = objective_of(train)
    assert objective.losses == [loss]
    assert (names(objective), objective.optimizer, objective.counter) == (WEIGHTS, optimizer, None)


def test_counter_and_var_list(graph):
    loss, step = network()[2], v1.train.get_or_create_global_step()
    train = v1.train.AdamOptimizer().minimize(loss, step, v1.trainable_variables()[:2])
    objective = objective_of(train)
    assert (names(objective), objective.counter.name) == (["w1", "b1"], "global_step")


@pytest.mark.parametrize("build", [by_hand, clipped])
def test_a_sum_is_not_taken_for_one_of_its_terms(graph, build):
    data = network()[2]
    penalties = [tf.nn.l2_loss(variable) for variable in v1.trainable_variables()]
    loss = data + tf.add_n(penalties)
    loss + tf.reduce_sum(v1.trainable_variables()[0])  # only ever reported
    objective = objective_of(build(loss))
    assert (objective.losses, objective.alternatives) == ([loss], [])


def test_tensors_that_fit_equally_are_listed(graph):
    loss = network()[2]
    shifted, named = loss + 1.0, tf.identity(loss, name="named")
    objective = objective_of(by_hand(named))
    assert (objective.losses, objective.alternatives) == ([named], [loss, shifted])


@pytest.mark.parametrize("batch", [None, 5])
def test_a_loss_that_is_not_a_scalar(graph, batch):
    loss = tf.square(network(batch)[1])
    assert objective_of(v1.train.AdamOptimizer().minimize(loss)).losses == [loss]


@pytest.mark.parametrize("optimizer", ["Adam", "GradientDescent", "Adagrad"])
def test_sparse_updates(graph, optimizer):
    loss = tf.reduce_sum(tf.square(tf.gather(weight("table", 6, 2), [1, 1, 4])))
    objective = objective_of(getattr(v1.train, f"{optimizer}Optimizer")(0.1).minimize(loss))
    assert (objective.losses, names(objective)) == ([loss], ["table"])
    assert objective.optimizer == optimizer


def test_moving_statistics_are_not_trained(graph):
    hidden, moving = network()[1], v1.get_variable("moving", [4], trainable=False)
    loss = tf.reduce_sum(tf.square(hidden - moving))
    update = v1.assign_sub(moving, 0.1 * (moving - tf.reduce_mean(hidden, 0)))
    train = tf.group(v1.train.AdamOptimizer().minimize(loss), update)
    assert names(objective_of(train)) == ["w1", "b1"]


def test_two_optimizers_apart_grouped_and_chained(graph):
    _, hidden, first = network()
    w1, b1, w2 = v1.trainable_variables()
    second = tf.reduce_sum(hidden)
    one = v1.train.AdamOptimizer().minimize(first, var_list=[w2])
    two = v1.train.AdamOptimizer().minimize(second, var_list=[w1, b1])
    with tf.control_dependencies([one]):
        chained = v1.train.AdamOptimizer().minimize(second, var_list=[w1, b1])
    assert objective_of(two).losses == [second]
    for roots in ([one, two], [tf.group(one, two)], [chained]):
        found = {o.losses[0]: names(o) for o in find_objectives(roots)}
        assert found == {first: ["w2"], second: ["w1", "b1"]}


def test_cond_and_loop(graph):
    kernel, flag = weight("kernel", 3, 3), v1.placeholder(tf.bool, [])
    state = tf.cond(flag, lambda: weight("start", 1, 3) * 2, lambda: tf.ones([1, 3]))
    body = lambda i, h: (i + 1, tf.tanh(h @ kernel))  # noqa: E731
    loss = tf.reduce_sum(tf.while_loop(lambda i, _: i < 3, body, (0, state))[1])
    objective = objective_of(v1.train.AdamOptimizer().minimize(loss))
    assert (objective.losses, sorted(names(objective))) == ([loss], ["kernel", "start"])


@pytest.mark.parametrize("scope", ["", "copy/"])
def test_an_imported_graph(graph, scope):
    v1.train.AdamOptimizer().minimize(network()[2], name="train")
    exported = v1.train.export_meta_graph()
    with (graph if scope else tf.Graph()).as_default() as target:  # a copy beside its original
        v1.train.import_meta_graph(exported, import_scope=scope.strip("/") or None)
    objective = objective_of(target.get_operation_by_name(f"{scope}train"))
    assert [loss.name for loss in objective.losses] == [f"{scope}loss:0"]
    assert names(objective) == [scope + name for name in WEIGHTS]


def test_ops_that_train_nothing(graph):
    loss = network()[2]
    v1.train.AdamOptimizer().minimize(loss)
    gradient = tf.gradients(loss, v1.trainable_variables())[0]
    assert find_objectives([loss.op, gradient.op, v1.global_variables_initializer()]) == []


def test_a_graph_deeper_than_the_stack():
    with tf.Graph().as_default():
        value = weight("w", 2)
        for _ in range(1100):
            value = tf.tanh(value)
        assert objective_of(by_hand(value)).losses == [value]
