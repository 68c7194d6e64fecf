"""Writes TensorBoard's event files while training goes on."""

from gradsight._export.tensorboard import EventWriter
from gradsight._store import rows
from gradsight._store.layout import Chunk, Source
from gradsight._store.rows import Entry
from .sink import Sink


class TensorBoardSink(Sink):
    def __init__(self, events: EventWriter, source: Source) -> None:
        self._events, self._chunk = events, Chunk(source, 0, 0)
        super().__init__()

    def write(self, entries: list[Entry]) -> None:
        if entries:
            self._events.write(rows.to_table(self._chunk, entries))

    def note_loss(self, entries: list[Entry], cause: str) -> str:
        return (
            f"cannot write event files to '{self._events.folder}' ({cause}). The run itself lacks "
            "nothing. Write them later with `gradsight export --to tensorboard`."
        )
