"""The words that every other part speaks. Nothing here knows a framework or a file.

Read `tensors` and `facts`, then `observer` and `adapter`, which are the two ends of a recording.
`ops` and `roles` describe a step op by op. `snapshot` and `findings` are what users get back,
as is an `incident`. `framework` is what an adapter says of itself, as data.

The rest are small tools, each to be read when it is met: `errors` and `guard` for failures,
`patterns` and `parts` for names and indices, `source` for the user's lines, `budget`, `measures`,
`launch`, `identity`, `walk` and `notebook`.
"""
