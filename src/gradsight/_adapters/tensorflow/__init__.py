"""The adapters for TensorFlow: `tape` for eager code and `tf.function`, `session` for graphs.

Read either of those first. `graph` reads what a static graph trains, and `distribute` joins the
replicas of a strategy. `rnn`, `ops` and `restrict` serve both adapters. `device` reduces tensors
on a GPU, `shapes` reads their shapes, and `framework` has the wording of fixes. Private names are
in the `compat` modules: here, in `tape` and in `graph`.
"""
