"""The links between a waiting run and the runs that it needs, as this host sees them."""

import os
from typing import Iterable, List, Optional

from offsite.shared import files, host
from offsite.shared.records import run_folder
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import NO_SCHEDULER, Dependant, NeededRun, Spec
from offsite.shared.tree.entries import hash_inputs

NEEDED_BY = "needed-by"


def find_needed(project: str, needed: NeededRun) -> Optional[RunFolder]:
    """Also after --fresh has set it aside."""
    usual = run_folder.run_named(needed["root"], project, needed["name"])
    if _has_id(usual, needed["id"]) or (files.exists_now(usual.path) and _has_id(usual, needed["id"])):
        return usual
    aside = needed["name"].partition("/")[0] + "~"
    others = (run for run in run_folder.folders_in(os.path.dirname(usual.path)) if run.name.startswith(aside))
    return next((run for run in others if _has_id(run, needed["id"])), None)


def sees_results(spec: Spec, target: str) -> bool:
    """Of a run whose records this host sees. Only a folder that is named after the run's id proves a shared disk."""
    if spec["launcher"]["machine"] == host.machine():
        return True
    if spec["scheduler"] != NO_SCHEDULER and spec["place"]["target"] == target:
        return True
    return not spec["in_place"] and not spec["fixed_output"] and files.exists_now(spec["work"])


def add_dependant(run: RunFolder, dependant: Dependant) -> None:
    folder = os.path.join(run.path, NEEDED_BY)
    files.make_private_folder(folder)
    files.replace_json(os.path.join(folder, hash_inputs(dependant)), dependant, sync=False)


def dependants_of(run: RunFolder) -> List[Dependant]:
    """The launches that have ever waited for it. Only their own records tell whether they still do."""
    folder = os.path.join(run.path, NEEDED_BY)
    return list(filter(None, (files.read_cache(os.path.join(folder, name)) for name in files.list_folder(folder))))


def still_waiting(runs: Iterable[RunFolder], launch: str) -> List[Attempt]:
    latest = (run.latest() for run in runs)
    return [attempt for attempt in latest if attempt.spec["launch"] == launch and attempt.awaits_others()]


def _has_id(run: RunFolder, run_id: str) -> bool:
    identity = run.identity_if_sound()
    return bool(identity and identity.get("id") == run_id)
