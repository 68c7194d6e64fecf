"""One adapter a framework. These are the only modules that import a framework or know its name.

Read `registry` first, which loads an adapter once the user has imported its framework. Then read
any one of `torch`, `tensorflow`, `keras` and `jax`.

The other files import no framework. `vocabulary` turns the frameworks' class names into facts,
`settings` gives their layers' and optimizers' settings common names, and `stored_facts` reads a
run's facts back. `launchers` finds a process's rank. `immutable_arrays` reduces TensorFlow's and
JAX's tensors on an accelerator.
"""
