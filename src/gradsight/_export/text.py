"""Text that is safe to hand to a terminal or to another program."""

import dataclasses
import json
import math
from typing import Any


def printable(text: str) -> str:
    """Spell out line breaks, escape codes and whatever else would act on a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def finding_lines(text: str) -> list[tuple[str, str | None]]:
    """The lines of a finding or a report, each with its colour if it is a heading."""
    colours = {"error": "red", "warning": "yellow", "note": "cyan"}
    return [(printable(line), colours.get(line.partition(" ")[0])) for line in text.split("\n")]


def strict_json(data: Any) -> str:
    """JSON has no NaN or Infinity, so those become strings of their names."""
    return json.dumps(spelled_out(data), indent=2, allow_nan=False)


def spelled_out(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, dict):
        return {key: spelled_out(item) for key, item in value.items()}
    if isinstance(value, list):
        return [spelled_out(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value
