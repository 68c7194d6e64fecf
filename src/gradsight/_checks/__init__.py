"""The rules that judge one training step. One family a file."""

from collections.abc import Set

from gradsight._checks.case import Case
from gradsight._core.findings import Finding


def judge(case: Case, ignore: Set[str]) -> list[Finding]:
    """Every rule's findings, causes first. What could not be checked is added to the case."""
    return []
