"""`gs.objective` and `gs.objectives` on graphs."""

import pytest
import tensorflow as tf

import gradsight as gs
from gradsight._adapters.tensorflow.session.adapter import ADAPTER
from tests.adapters.tensorflow.session.support import network, session, v1, watching, weight
from tests.adapters.tensorflow.session.test_objectives import (
    Signum,
    by_hand,
    clipped,
    renamed,
    with_averages,
)


def counted(loss):
    return v1.train.AdamOptimizer().minimize(loss, v1.train.get_or_create_global_step())


def ids(variables):
    return [id(variable) for variable in variables]


@pytest.mark.parametrize(
    "build", [counted, clipped, by_hand, renamed, with_averages, lambda x: Signum().minimize(x)]
)
def test_the_op_or_only_its_graph_gives_the_objective(graph, build):
    loss = network()[2]
    train = build(loss)
    v1.train.Saver(), v1.global_variables_initializer()
    graph.finalize()
    of_op, (of_graph,) = gs.objective(train), gs.objectives(graph)
    for found in (of_op, of_graph):
        assert found.loss is loss
        assert ids(found.variables) == ids(v1.trainable_variables())
    assert of_op.train_op is train
    assert of_graph.train_op is train or build is with_averages


def test_two_optimizers(graph):
    _, hidden, first = network()
    w1, b1, w2 = v1.trainable_variables()
    one = v1.train.AdamOptimizer().minimize(first, var_list=[w2])
    with tf.control_dependencies([one]):
        two = v1.train.AdamOptimizer().minimize(hidden, var_list=[w1, b1])
    both = tf.group(one, two)
    found = [(o.optimizer, o.train_op, o.loss, ids(o.variables)) for o in gs.objectives(graph)]
    assert found == [("Adam", one, first, ids([w2])), ("Adam_1", two, hidden, ids([w1, b1]))]
    assert ADAPTER.count_optimizers() == 2
    assert gs.objective(both, optimizer="Adam_1").loss is hidden
    for step, message in [(both, "several"), ([one, two], "several"), (first, "trains nothing")]:
        with pytest.raises(gs.GradsightError, match=f"{message}.*gs.objectives"):
            gs.objective(step)


def test_optimizers_are_counted_in_graphs_that_have_run():
    with watching():
        with tf.Graph().as_default():
            counted(tf.square(weight("w", 1)))
            sess = session()
        assert ADAPTER.count_optimizers() == 1
    sess.close()


@pytest.mark.parametrize("collections", [True, False])
def test_an_imported_graph_has_variables_and_can_be_stepped(graph, collections):
    feed, _, loss = network()
    v1.train.AdamOptimizer().minimize(loss, name="train")
    exported = v1.train.export_meta_graph()
    with tf.Graph().as_default() as target:
        if collections:
            v1.train.import_meta_graph(exported)
        else:
            tf.import_graph_def(exported.graph_def, name="")
    (found,) = gs.objectives(target)
    assert (found.loss.name, found.train_op.name) == ("loss:0", "train")
    assert [v.name for v in found.variables if isinstance(v, tf.Variable)] == [
        "w1:0",
        "b1:0",
        "w2:0",
    ]
    snap = gs.snapshot(found.train_op, {key.name: x for key, x in feed.items()}, ops=True)
    assert snap.loss == pytest.approx(session().run(loss, feed))


def test_what_is_no_part_of_a_graph_is_left_to_others():
    for other in (print, [], "train", tf.constant(1.0), tf.Variable(1.0), [tf.constant(1.0)]):
        assert ADAPTER.objectives(other) is None
