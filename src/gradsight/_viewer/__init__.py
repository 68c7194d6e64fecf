"""The viewer: one page, served live, exported as a file, or shown in a notebook.

The page in `static` asks for `answers`: an `overview` with its `outline`, one `layer` with its
`fates`, or a `comparison`. These read `series`, and thin them to `points`. `launch` starts the
`server`, which answers live for some `runs`. `page` writes a file with the answers `embedded`.
"""

from pathlib import Path

STATIC = Path(__file__).with_name("static")
