"""The words that every other part speaks. Nothing here knows a framework or a file.

Read `tensors` and `facts`, then `observer` and `adapter`, which are the two ends of a recording.
`ops` and `roles` describe a step op by op. `snapshot` and `findings` are what users get back.
"""
