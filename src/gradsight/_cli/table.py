"""What `show` and `run` share: the layer table, with the layers that findings name opened."""

from functools import cache

from gradsight._adapters.stored_facts import read_facts
from gradsight._core import patterns
from gradsight._core.errors import GradsightError
from gradsight._core.findings import Report
from gradsight._export.folded_table import Choice, folded, included
from gradsight._export.layer_table import Layer, table_and_cells
from gradsight._export.terminal import Model, print_sweep, print_table
from gradsight._store.layers import homes_of, layers
from gradsight._store.reader import Reader

_MOST_TABLES = 4  # with more optimizers, a run is a sweep
_MOST_NAMED = 6


def is_sweep(reader: Reader) -> bool:
    return reader.optimizer is None and len(reader.description().first_steps) > _MOST_TABLES


def print_layers(
    reader: Reader,
    step: int | None = None,
    choice: Choice = Choice(),  # noqa: B008
    report: Report | None = None,
    repeat_warnings: bool = True,
) -> None:
    table, each_cells = table_and_cells(reader, step)
    sections = list(zip(table.optimizers, each_cells, strict=True))
    description = reader.description()
    if is_sweep(reader) and choice == Choice():
        models = [
            Model(its, cells.layer("", [], list(cells.present)), _verdict(reader.of(its.optimizer)))
            for its, cells in sections
        ]
        print_sweep(table, models, repeat_warnings)
        return
    _require_matches(choice, [layer for section in table.optimizers for layer in section.layers])

    @cache
    def named() -> list[str]:
        findings = (_report(reader) if report is None else report).findings
        home = homes_of(layers(description))
        return list(filter(None, (home(each.name) for each in findings)))[:_MOST_NAMED]

    parts = []
    for section, cells in sections:
        own = reader.of(section.optimizer)
        facts = read_facts(description.of_model(section.optimizer).facts)
        parts.append(folded(own, section, cells, choice, facts, named))
    print_table(table, parts, repeat_warnings)


def _require_matches(choice: Choice, known: list[Layer]) -> None:
    for pattern in choice.include:
        if not any(included(layer, Choice(include=(pattern,))) for layer in known):
            names = [layer.name for layer in known]
            raise GradsightError(f"--include: {patterns.no_match(pattern, names)}")


def _report(reader: Reader) -> Report:
    from gradsight._rules.judge_run import report_on

    return report_on(reader, read_facts)


def _verdict(reader: Reader) -> str:
    report = _report(reader)
    if not report.findings:
        return "too few steps" if any(x.startswith("all:") for x in report.unchecked) else "none"
    first, *others = report.findings
    return f"{first.severity}: {first.code}" + (f", and {len(others)} more" if others else "")
