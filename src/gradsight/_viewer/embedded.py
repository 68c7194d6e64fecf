"""All the answers that a page without a server needs, thinned until they fit."""

import math
import random
from bisect import bisect_left
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

from gradsight._store.layers import Members, layers
from gradsight._store.reader import Reader
from gradsight._store.rows import SCALAR, STEP
from .answers import Answers
from .points import EVERY_STEP, Answer, Detail, as_json


def _detail(level: int) -> Detail:
    """Each level takes about three quarters of the room of the one before."""
    share = 0.75**level
    points, profiles, steps = (max(int(x * share), 8) for x in (6000, 600, 400))
    neurons = max(int(512 * share**0.5), 32)
    return Detail(400, min(points, 1500), profiles, steps, neurons, 5 if level < 8 else 4)


_DETAILS = [replace(_detail(0), digits=None), *map(_detail, range(15))]
_MOST_ROWS = 600_000  # read for the layers' pages, so that a long run is exported in seconds
_TRIED_PAGES = 12
_FEWEST_PAGES = 3  # however long the run


def embedded(reader: Reader, room: int) -> str:
    """At most `room` bytes of JSON. `thinned` tells of all that was left out."""
    run = Answers(reader, reader.run.resolve().name)
    omissions: list[str] = []
    summary = _cut(run.summary(), ["warnings", "gaps"], room // 50, omissions)
    findings = _cut(run.findings(), ["findings", "unchecked", "incidents"], room // 20, omissions)
    answers = [_entry("findings/0", findings)]
    faulty = {finding["layer"] for finding in findings["findings"]}
    optimizers = summary["optimizers"]
    for done, optimizer in enumerate(optimizers):
        left = room - room // 100 - _size(summary) - sum(map(len, answers))
        part = _Part(run, reader.of(optimizer), omissions)
        answers += part.answers(faulty, left // (len(optimizers) - done))
    if omissions:
        told = "; ".join(list(dict.fromkeys(omissions))[:8])
        summary["thinned"] = f"This page is thinned: {told}. gradsight view shows everything."
    return f'{{"runs":{as_json([summary])},"answers":{{{"".join(answers)[:-1]}}}}}'


class _Part:
    """One optimizer's overview and layers."""

    def __init__(self, run: Answers, reader: Reader, omissions: list[str]) -> None:
        self._run, self._optimizer, self._omissions = run, reader.optimizer, omissions
        self._steps = len(reader.read([], kind=[STEP])["step"].unique())
        self._scalar_steps = len(reader.read([], kind=[SCALAR])["step"].unique())
        self._reader = reader

    def answers(self, faulty: set[str], room: int) -> list[str]:
        first = _entry(f"overview/0/{self._optimizer}", overview := self._overview(room // 2))
        known = layers(self._reader.description())
        names = sorted(_by_worth(overview), key=lambda name: name not in faulty)
        return [first, *self._layers({name: known[name] for name in names}, room - len(first))]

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
            self._omissions.append("a column of the heat map shows the largest of several steps")
        self._note_thinning(detail, self._scalar_steps)
        if _size(overview) <= room:
            return overview

        cut = _cut(overview | {"clipped": None}, ["scalars"], room // 2, self._omissions)
        total = len(cut["layers"])
        while _size(cut) > room and cut["layers"]:
            kept = len(cut["layers"]) // 2
            cut["layers"], cut["outline"] = cut["layers"][:kept], None
            cut["heat"] = {metric: grid[:kept] for metric, grid in cut["heat"].items()}
        if len(cut["layers"]) < total:
            self._omissions.append(f"it has the first {len(cut['layers']):,} of {total:,} layers")
        return cut

    def _layers(self, wanted: dict[str, Members], room: int) -> list[str]:
        """Fewer points first, and then fewer layers: the last of `wanted` go first."""
        tensors = list(accumulate(len(members.series) for members in wanted.values()))
        if not tensors:
            return []
        most = min(_MOST_ROWS // max(self._steps, 1), room // self._least_size(_DETAILS[-1]))
        names = list(wanted)[: max(sum(count <= most for count in tensors), _FEWEST_PAGES)]
        names, details = self._candidates(names, room)
        for detail in details:
            pages, widest = self._pages(names, detail, room)
            if len(pages) == len(names):
                break

        self._note_thinning(detail, self._steps)
        if self._steps > detail.profiles:
            self._omissions.append("histograms and neurons are shown at some of the steps")
        if widest > detail.neurons:
            self._omissions.append(f"a wide layer shows {detail.neurons} of its neurons")
        if len(pages) < len(wanted):
            self._omissions.append(
                f"{len(pages):,} of {len(wanted):,} layers have a page, first those that stand out"
            )
        return pages

    def _candidates(self, names: list[str], room: int) -> tuple[list[str], list[Detail]]:
        """The pages that may fit, and at which details. Judged from a sample, for speed."""
        details = [each for each in _DETAILS[:-1] if len(names) * self._least_size(each) < room]
        details.append(_DETAILS[-1])
        tried = random.Random(0).sample(names, min(len(names), _TRIED_PAGES))
        read = self._run.layers(self._optimizer, tried, EVERY_STEP, details[0])

        @cache
        def fitting(detail: Detail) -> float:
            return room * len(tried) / _size([read.answer(name, detail) for name in tried])

        if fitting(details[-1]) < len(names):
            return names[: max(math.ceil(1.5 * fitting(details[-1])), _FEWEST_PAGES)], details[-1:]
        first = bisect_left(details, True, key=lambda detail: fitting(detail) >= len(names))
        return names, details[first:]

    def _pages(self, names: list[str], detail: Detail, room: int) -> tuple[list[str], int]:
        """The pages that fit, and their most neurons. Above the least detail, a miss ends it."""
        read = self._run.layers(self._optimizer, names, EVERY_STEP, detail)
        pages, widest = [], 0
        for name in names:
            page = _entry(f"layer/0/{self._optimizer}/{name}", answer := read.answer(name))
            if len(page) <= room:
                pages.append(page)
                neurons = filter(None, (tensor["neurons"] for tensor in answer["tensors"]))
                room, widest = room - len(page), max([widest, *(x["total"] for x in neurons)])
            elif detail != _DETAILS[-1] or room < self._least_size(detail) * 20:
                break
        return pages, widest

    def _least_size(self, detail: Detail) -> int:
        """A low guess at one tensor's bytes, to skip what has no hope of fitting."""
        numbers = 6 * min(self._steps, detail.points) + 30 * min(self._steps, detail.profiles)
        return 200 + numbers * ((detail.digits or 15) + 4)

    def _note_thinning(self, detail: Detail, steps: int) -> None:
        if steps > detail.points:
            self._omissions.append("curves keep only the extremes of each stretch of steps")
        if detail.digits:
            self._omissions.append("numbers are rounded")


def _by_worth(overview: Answer) -> list[str]:
    """The odd layers, those outside any block, and then blocks from both ends inwards."""
    names = [row["name"] for row in overview["layers"]]
    outline = overview["outline"] or {"stacks": [], "odd": [], "twins": [], "plumbing": []}
    ranks = {place: min(place, len(names) - place) / len(names) for place in range(len(names))}
    for _, places in (part for stack in outline["stacks"] for part in stack["parts"]):
        ranks |= {place: 1 + min(x, len(places) - 1 - x) for x, place in enumerate(places)}
    ranks |= dict.fromkeys([*outline["plumbing"], *(x for x, _ in outline["twins"])], len(names))
    ranks |= dict.fromkeys(outline["odd"], -1)
    return [names[place] for place in sorted(range(len(names)), key=ranks.__getitem__)]


def _cut(answer: Answer, keys: list[str], room: int, omissions: list[str]) -> Answer:
    """A copy in which these lists or mappings are shortened until together they fit."""
    cut = dict(answer)
    for key in keys:
        while cut[key] and _size(cut[key]) > room // len(keys):
            half = list(cut[key])[: len(cut[key]) // 2]
            cut[key] = {name: cut[key][name] for name in half} if key == "scalars" else half
        if len(cut[key]) < len(answer[key]):
            omissions.append(f"it has the first {len(cut[key]):,} of {len(answer[key]):,} {key}")
    return cut


def _entry(key: str, answer: Answer) -> str:
    """As JSON, with a comma after it. Numbers take long to write, so each is written once."""
    return f"{as_json(key)}:{as_json(answer)},"


def _size(answer: Any) -> int:
    return len(as_json(answer))
