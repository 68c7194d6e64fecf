"""MLflow's open run. Each metric has its own steps there, and an ended run still takes them."""

import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache, partial
from typing import Any

from gradsight._core.findings import Finding
from gradsight._core.source import live_frames, locals_of
from .sink import PREFIX, Row, TrackedRun

HOW_TO_OPEN = "Train inside `with mlflow.start_run():`, or give the trainer its MLflow logger."
_BATCH = 1000  # metrics, the most that one request may hold
_LOOK_AGAIN = 1.0  # seconds, after which the stack is searched again for Lightning's logger


class MlflowRun:
    def __init__(self, client: Callable[[], Any], run_id: str) -> None:
        self.client, self.run_id, self.found_at = client, run_id, time.monotonic()

    def on_step(self, row: Row) -> None:
        pass

    def log(self, rows: Sequence[Row]) -> None:
        metric, now = sys.modules["mlflow"].entities.Metric, int(time.time() * 1000)
        metrics = [
            metric(re.sub(r"[^\w./ -]", "_", f"{row.section}/{name}"), value, now, row.step)
            for row in rows
            for name, value in row.values.items()
        ]
        for start in range(0, len(metrics), _BATCH):
            self.client().log_batch(self.run_id, metrics[start : start + _BATCH], synchronous=True)

    def log_findings(self, findings: Sequence[Finding]) -> None:
        codes = ", ".join(f"{each.severity} {each.code}" for each in findings)
        self.client().set_tag(self.run_id, f"{PREFIX}.findings", codes or "none")
        content = {"findings": list(map(asdict, findings))}
        self.client().log_dict(self.run_id, content, f"{PREFIX}/findings.json")

    def log_page(self, html: str) -> None:
        self.client().log_text(self.run_id, html, f"{PREFIX}/run.html")


def open_run(known: TrackedRun | None, before_end: Callable[[], None]) -> TrackedRun | None:
    if (mlflow := sys.modules.get("mlflow")) is None:
        return None
    latest = known if isinstance(known, MlflowRun) else None
    if active := mlflow.active_run():  # which is the calling thread's
        run_id = active.info.run_id
        if latest and latest.run_id == run_id:
            return latest
        return MlflowRun(cache(partial(mlflow.MlflowClient, mlflow.get_tracking_uri())), run_id)
    if latest and time.monotonic() < latest.found_at + _LOOK_AGAIN:
        return latest
    if (logger := _lightnings_logger()) and not (latest and latest.run_id == logger.run_id):
        return MlflowRun(lambda: logger.experiment, logger.run_id)
    if latest:
        latest.found_at = time.monotonic()
    return latest


def _lightnings_logger() -> Any | None:
    """The MLFlowLogger of a Lightning trainer on the stack. Its run is not MLflow's active one."""
    frames = (x for x in live_frames() if "lightning" in x.f_globals.get("__name__", ""))
    trainers = (locals_of(frame).get("self") for frame in frames)
    loggers = (each for trainer in trainers for each in getattr(trainer, "loggers", ()))
    return next((each for each in loggers if type(each).__name__ == "MLFlowLogger"), None)
