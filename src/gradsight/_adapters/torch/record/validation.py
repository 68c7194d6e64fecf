"""Picks up the validation loss that a trainer has worked out."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradsight._core.observer import VALIDATION_LOSS, Observer


class Validation:
    """Reads a trainer's logs. Holds only those, which outlive it and keep no model alive."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._history: Sequence[Mapping[str, Any]] = ()  # Hugging Face's, which grows
        self._read = 0
        self._latest: Mapping[str, Any] = {}  # Lightning's, whose values are replaced
        self._logged: dict[str, Any] = {}

    def follow(self, trainer: Any | None) -> None:
        if trainer is not None:
            self._history = getattr(trainer.state, "log_history", ())
            self._latest = getattr(trainer, "callback_metrics", {})
            self._read, self._logged = len(self._history), dict(self._latest)

    def log(self) -> None:
        """Whatever is new belongs to the latest step."""
        if not (self._history or self._latest):
            return
        entries, self._read = self._history[self._read :], len(self._history)
        for entry in (*entries, self._latest):
            for name in filter(VALIDATION_LOSS.fullmatch, entry):
                if entry[name] is not self._logged.get(name):
                    self._logged[name] = entry[name]
                    self._observer.log(name, float(entry[name]))
