"""Opens the prompt on an incident of a run, which needs no framework."""

from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from gradsight._core.errors import GradsightError, listing
from gradsight._store import incidents, snapshots
from gradsight._store.reader import Reader
from .filters import NON_FINITE, has_inf_or_nan
from .prompt import Prompt
from .stop import Stop


def open_incident(run: Path, step: int | None) -> None:
    found = incidents.read(Reader(run))
    if not found:
        raise GradsightError(f"'{run}' has no incident: no step went non-finite or spiked.")
    chosen = [each for each in found if step in (None, each.step)]
    if not chosen:
        steps = listing(dict.fromkeys(each.step for each in found))
        raise GradsightError(f"Step {step} is no incident. --step takes one of {steps}.")
    incident = next((each for each in chosen if each.snapshot), chosen[0])
    if (snapshot := incident.snapshot) is None:
        raise GradsightError(
            f"Step {incident.step} has no tensors to look at. {incident.finding.message}"
        )
    snapshot = replace(snapshot, ops=snapshot.ops or snapshots.without_ops())
    filters = {NON_FINITE: has_inf_or_nan}
    stop = Stop(incident.optimizer, incident.step, snapshot, filters, _refuse, is_stored=True)
    Prompt().interact(replace(stop, origin=incident.finding))


def _refuse() -> NoReturn:
    raise GradsightError("check runs the step's ops again, which needs the script. Debug that.")
