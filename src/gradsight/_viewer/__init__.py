"""The viewer: one page, served live, exported as a file, or shown in a notebook."""

from pathlib import Path

STATIC = Path(__file__).with_name("static")
