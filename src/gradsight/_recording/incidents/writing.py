"""Puts an incident on disk before training goes on, since the next thing may be a crash."""

import threading

from gradsight._core.observer import Observer
from gradsight._store import incidents
from ..sinks.parquet import ParquetSink
from .keeper import Caught

PATIENCE = 60  # seconds, after which a disk that hangs no longer holds training up


def write_incident(parquet: ParquetSink, number: int, caught: Caught, observer: Observer) -> None:
    failures: list[Exception] = []

    def write() -> None:
        try:
            marks = {"is_dropped": caught.is_dropped, "is_elsewhere": caught.is_elsewhere}
            incidents.write(parquet.run, parquet.source, number, caught.incident, **marks)
        except (OSError, ValueError, TypeError) as error:
            failures.append(error)
        parquet.flush()  # the steps that led to it

    if threading.main_thread().is_alive():
        (writer := threading.Thread(target=write, name="gradsight", daemon=True)).start()
        writer.join(PATIENCE)
    else:  # at exit no thread can be started
        write()
    for error in failures:
        observer.warn(
            "lost incident",
            f"the incident at step {caught.incident.step} could not be written ({error}). See that "
            "the disk has room.",
        )
