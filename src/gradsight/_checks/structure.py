"""The rules on how a model is put together."""

from gradsight._checks.case import Rule
from gradsight._core.findings import Code

RULES: dict[Code, Rule] = {}
