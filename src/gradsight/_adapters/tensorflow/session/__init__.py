"""Records `tf.compat.v1` sessions. It never changes an op of a graph.

After `adapter`, read `run_hook`, which adds fetches to `Session.run`, and `listener`, which makes
events of the results. A `plan` says what to fetch (`activations`), and when that is safe
(`fetching`).
"""
