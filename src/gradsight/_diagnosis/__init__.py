"""The rules that judge a recorded run. One family a file."""

from collections.abc import Set

from gradsight._core.findings import Finding
from gradsight._diagnosis.history import History


def judge(history: History, ignore: Set[str]) -> list[Finding]:
    """Every rule's findings, causes first. What could not be judged is added to the history."""
    return []
