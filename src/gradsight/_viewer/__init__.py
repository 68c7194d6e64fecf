"""The viewer: one page, served live, exported as a file, or shown in a notebook.

The page in `static` asks for `answers`, which are an `overview` or one `layer`. `server` gives them
live for some `runs`, and `page` writes a file with them `embedded`.
"""

from pathlib import Path

STATIC = Path(__file__).with_name("static")
