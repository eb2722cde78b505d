"""The dispatchers of hosts that share a disk, and take their trials from one list.

The list is a folder under the launch's. It holds `trials`, a file `WORD.json` for each dispatcher, and `WORD.gone` once
that one has left. Only a dispatcher's own host can tell that it has died, so that host writes it down for the others.
`WORD.fault` is there while its host seems unable to run the command.
"""

import contextlib
import os
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from offsite.shared import files, host, processes
from offsite.shared.compat import TypedDict
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import End, Location, ProcessId, Spec, Submission

from .spec import with_paths

Turn = Tuple[str, int, str]  # a run's folder, attempt and launch
# Release 0.1 knows one owner for each attempt, and leaves alone one whose owner is on another machine.
ELSEWHERE = ProcessId(machine="pool", boot="", space="", pid=0, born="")


class Member(TypedDict):
    """WORD.json: a dispatcher, and what is different on its host."""

    owner: ProcessId
    place: Location
    root: str
    data: Dict[str, str]
    fresh: bool


class Roll(NamedTuple):
    """Who can still start the waiting trials."""

    hosts: List[str]
    left_out: Dict[str, str]  # the hosts that leave the trials to those, each with its fault
    is_alive_here: bool
    end: Optional[End]  # if nobody can


def create(attempts: Sequence[Attempt]) -> Submission:
    """Makes the list. Returns what each of its attempts records, once a dispatcher has entered."""
    submission = Submission(owner=ELSEWHERE, pool="pool-" + files.unique_word())
    folder = folder_of(attempts[0], submission)
    files.make_private_folder(folder)
    trials = [(os.path.basename(attempt.run.path), attempt.number) for attempt in attempts]
    files.replace_json(os.path.join(folder, "trials"), {"trials": trials})
    return submission


def folder_of(attempt: Attempt, submission: Submission) -> str:
    """By the run's own path, because hosts may mount the disk at different places."""
    project = os.path.dirname(os.path.dirname(attempt.run.path))
    return os.path.join(project, "launches", attempt.spec["launch"], submission["pool"])


def turns_in(folder: str, beside: Attempt) -> List[Turn]:
    parent, listed = os.path.dirname(beside.run.path), files.read_json(os.path.join(folder, "trials"))
    return [(os.path.join(parent, name), number, beside.spec["launch"]) for name, number in (listed or {})["trials"]]


def enter(folder: str, member: Member) -> str:
    """Returns the path of its file."""
    path = os.path.join(folder, files.unique_word() + ".json")
    files.replace_json(path, member)
    return path


def leave(path: str, end: End) -> None:
    """`end` is for the trials that still wait, if no other dispatcher is left."""
    with contextlib.suppress(OSError):  # its host finds it gone again
        files.create_json(_gone(path), end)


def record_fault(path: str, cause: Optional[str]) -> None:
    if cause:
        files.replace_json(_fault(path), {"cause": cause}, sync=False)
    else:
        files.remove(_fault(path))


def call_roll(folder: str) -> Roll:
    members = _members(folder)
    alive = {path: processes.is_alive(member["owner"]) for path, member in members.items()}
    ends = {path: end_of_killed(members[path]["owner"]) for path in members if alive[path] is False}
    for path, end in ends.items():
        if not files.exists_now(_gone(path)):
            leave(path, end)
    # Read after writing, so that of two hosts that do this at once, one sees what both have found.
    for path in members:
        recorded = files.read_cache_now(_gone(path))
        if recorded:
            ends[path] = recorded
    faults = {
        each["place"]["host"]: files.read_cache_now(_fault(path)) for path, each in members.items() if path not in ends
    }
    # If every host has a fault, it is the command's, and each trial gets its own try.
    hosts = sorted(name for name, fault in faults.items() if not fault) or sorted(faults)
    left_out = {name: fault["cause"] for name, fault in faults.items() if fault and name not in hosts}
    return Roll(hosts, left_out, any(alive.values()), None if hosts else next(iter(ends.values()), None))


def end_of_killed(owner: ProcessId) -> End:
    """For a process of this machine that is gone."""
    if processes.has_restarted(owner):
        return make_end("rebooted", "The host restarted while the run was live.")
    message = "offsite's processes on the host were killed, as a logout does where KillUserProcesses is set."
    return make_end("supervisor_killed", message)


def spec_on(member: Member, spec: Spec) -> Spec:
    """A trial's settings for that host, which may have a scratch disk of its own."""
    if member["place"] == spec["place"]:
        return spec
    draft: Spec = {**spec, "place": member["place"], "data": {**spec["data"], **member["data"]}}
    placed = with_paths(draft, member["root"], spec if spec["first_attempt"] > 1 else None)
    return {**draft, **placed, "launcher": member["owner"], "agent": host.agent_folder()}


def data_in_use(launch_folder: str) -> List[str]:
    """By the trials that have yet to start, whose specs name only the data of the host that recorded them."""
    folders = (os.path.join(launch_folder, name) for name in files.list_folder(launch_folder))
    return [path for folder in folders for member in _members(folder).values() for path in member["data"].values()]


def _members(folder: str) -> Dict[str, Member]:
    paths = (os.path.join(folder, name) for name in sorted(files.list_folder(folder)) if name.endswith(".json"))
    return {path: member for path, member in ((path, files.read_cache(path)) for path in paths) if member}


def _fault(path: str) -> str:
    return os.path.splitext(path)[0] + ".fault"


def _gone(path: str) -> str:
    return os.path.splitext(path)[0] + ".gone"
