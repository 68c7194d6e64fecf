"""All the answers that a page without a server needs, thinned until they fit."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

from gradsight._store.layers import Members, layers
from gradsight._store.reader import Reader
from gradsight._store.rows import SCALAR, STEP
from .answers import Answers
from .points import EVERY_STEP, Answer, Detail, as_json

_DETAILS = [
    Detail(),
    Detail(points=600, profiles=60, neuron_steps=80, neurons=256, digits=5),
    Detail(points=300, profiles=24, neuron_steps=40, neurons=128, digits=4),
    Detail(points=120, profiles=10, neuron_steps=16, neurons=64, digits=4),
]
_MOST_ROWS = 600_000  # read for the layers' pages, so that a long run is exported in seconds
_FEWEST_PAGES = 3  # however long the run


def embedded(reader: Reader, room: int) -> Answer:
    """At most `room` bytes as JSON. `thinned` tells of all that was left out."""
    run = Answers(reader, reader.run.resolve().name)
    losses: list[str] = []
    summary = _cut(run.summary(), ["warnings", "gaps"], room // 50, losses)
    findings = _cut(run.findings(), ["findings", "unchecked"], room // 20, losses)
    answers = {"findings/0": findings}
    faulty = {finding["layer"] for finding in findings["findings"]}
    optimizers = summary["optimizers"]
    for done, optimizer in enumerate(optimizers):
        left = room - room // 100 - _size(summary) - _size(answers)
        part = _Part(run, reader.of(optimizer), losses)
        answers |= part.answers(faulty, left // (len(optimizers) - done))
    if losses:
        told = "; ".join(list(dict.fromkeys(losses))[:8])
        summary["thinned"] = f"This page is thinned: {told}. gradsight view shows everything."
    return {"runs": [summary], "answers": answers}


class _Part:
    """One optimizer's overview and layers."""

    def __init__(self, run: Answers, reader: Reader, losses: list[str]) -> None:
        self._run, self._optimizer, self._losses = run, reader.optimizer, losses
        self._steps = len(reader.read([], kind=[STEP])["step"].unique())
        self._scalar_steps = len(reader.read([], kind=[SCALAR])["step"].unique())
        self._reader = reader

    def answers(self, faulty: set[str], room: int) -> Answer:
        answers = {f"overview/0/{self._optimizer}": (overview := self._overview(room // 2))}
        known = layers(self._reader.description())
        names = sorted((row["name"] for row in overview["layers"]), key=lambda x: x not in faulty)
        return answers | self._layers({name: known[name] for name in names}, room - _size(answers))

    def _overview(self, room: int) -> Answer:
        detail, rows = Detail(), 3 * max(len(layers(self._reader.description())), 1)
        if rows * min(detail.columns, self._steps) * 24 > room:  # the bytes of a whole float
            columns = min(max(room // (rows * 12), 8), detail.columns)
            detail = replace(detail, columns=columns, digits=4)
        while True:
            overview = self._run.overview(self._optimizer, EVERY_STEP, detail)
            if _size(overview) <= room or detail.points < 50:
                break
            detail = Detail(max(detail.columns // 2, 8), detail.points // 4, digits=4)
        if len(overview["first"]) < self._steps:
            self._losses.append("a column of the heat map shows the largest of several steps")
        self._tell_of(detail, self._scalar_steps)
        if _size(overview) <= room:
            return overview

        cut = _cut(overview, ["scalars"], room // 2, self._losses)
        total = len(cut["layers"])
        while _size(cut) > room and cut["layers"]:
            kept = len(cut["layers"]) // 2
            cut["layers"] = cut["layers"][:kept]
            cut["heat"] = {metric: grid[:kept] for metric, grid in cut["heat"].items()}
        if len(cut["layers"]) < total:
            self._losses.append(f"it has the first {len(cut['layers']):,} of {total:,} layers")
        return cut

    def _layers(self, wanted: dict[str, Members], room: int) -> Answer:
        """Fewer points first, and then fewer layers: the last of `wanted` go first."""
        tensors = list(accumulate(len(members.series) for members in wanted.values()))
        if not tensors:
            return {}
        most = min(_MOST_ROWS // max(self._steps, 1), room // self._least_size(_DETAILS[-1]))
        names = list(wanted)[: max(sum(count <= most for count in tensors), _FEWEST_PAGES)]
        hopeful = [d for d in _DETAILS[:-1] if tensors[len(names) - 1] * self._least_size(d) < room]
        for detail in [*hopeful, _DETAILS[-1]]:
            pages = self._pages(names, detail, room)
            if len(pages) == len(names):
                break

        self._tell_of(detail, self._steps)
        if self._steps > detail.profiles:
            self._losses.append("histograms and neurons are shown at some of the steps")
        neurons = (tensor["neurons"] for page in pages.values() for tensor in page["tensors"])
        if any(each and each["total"] > detail.neurons for each in neurons):
            self._losses.append(f"a wide layer shows {detail.neurons} of its neurons")
        if len(pages) < len(wanted):
            self._losses.append(
                f"{len(pages):,} of {len(wanted):,} layers have a page, first those with findings"
            )
        return pages

    def _pages(self, names: list[str], detail: Detail, room: int) -> Answer:
        """Those that fit. While there is less detail to try, it ends at the first that does not."""
        read = self._run.layers(self._optimizer, names, EVERY_STEP, detail)
        pages: Answer = {}
        for name in names:
            page = {f"layer/0/{self._optimizer}/{name}": read.answer(name)}
            if (size := _size(page)) <= room:
                pages, room = pages | page, room - size
            elif detail != _DETAILS[-1] or room < self._least_size(detail) * 20:
                break
        return pages

    def _least_size(self, detail: Detail) -> int:
        """A low guess at one tensor's bytes, to skip what has no hope of fitting."""
        numbers = 6 * min(self._steps, detail.points) + 30 * min(self._steps, detail.profiles)
        return 200 + numbers * ((detail.digits or 15) + 4)

    def _tell_of(self, detail: Detail, steps: int) -> None:
        if steps > detail.points:
            self._losses.append("curves keep only the extremes of each stretch of steps")
        if detail.digits:
            self._losses.append("numbers are rounded")


def _cut(answer: Answer, keys: list[str], room: int, losses: list[str]) -> Answer:
    """A copy in which these lists or mappings are shortened until together they fit."""
    cut = dict(answer)
    for key in keys:
        while cut[key] and _size(cut[key]) > room // len(keys):
            half = list(cut[key])[: len(cut[key]) // 2]
            cut[key] = {name: cut[key][name] for name in half} if key == "scalars" else half
        if len(cut[key]) < len(answer[key]):
            losses.append(f"it has the first {len(cut[key]):,} of {len(answer[key]):,} {key}")
    return cut


def _size(answer: Any) -> int:
    return len(as_json(answer))
