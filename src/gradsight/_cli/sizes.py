"""Sizes in bytes, as they are typed."""

import re

import click


def size(text: str) -> int:
    """Bytes, from the likes of 500MB or 2GiB."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.upper())
    if not found:
        raise click.BadParameter(f"{text!r} is not a size. Write it as in 500MB or 2GiB.")
    power = " KMGT".index(found[2] or " ")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)
