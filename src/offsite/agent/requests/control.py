"""Requests that end and remove runs."""

import os
import time
from typing import List, Optional

from offsite.agent.environments import cache
from offsite.agent.lifecycle import ending, run_status
from offsite.agent.lifecycle.stopping import stop_runs
from offsite.agent.lifecycle.usage import keep_use
from offsite.agent.results.code_removal import remove_code
from offsite.agent.runs import pool
from offsite.agent.runs.needs import dependants_of
from offsite.agent.runs.standings import forget_removed
from offsite.shared import files, host, paths
from offsite.shared.errors import UsageError
from offsite.shared.records import run_folder
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import NEEDS_MET, Attempt, RunFolder
from offsite.shared.schema import RunRef, RunStatus, Spec
from offsite.shared.text import format_size
from offsite.shared.tree import data, snapshots

from .server import Session, request

# Anything younger may belong to a launch that is still under way.
LEFTOVER_SECONDS = 3600


@request
def stop(session: Session, *, refs: List[RunRef]) -> List[RunStatus]:
    return stop_runs([run_folder.locate(session.root, ref) for ref in refs])


@request
def write_off(session: Session, *, refs: List[RunRef]) -> List[RunStatus]:
    """On the user's word, for runs whose processes cannot be checked. Any that does live will see the stop request."""
    runs = [run_folder.locate(session.root, ref) for ref in refs]
    for attempt in (run.latest() for run in runs):
        attempt.request_stop()
        ending.conclude_vanished(attempt, {**make_end("written_off", "Given up on request."), "next": False})
    return run_status.observe(runs)


@request
def withdraw(session: Session, *, ref: RunRef) -> bool:
    """Ends a run that has never started, to start it elsewhere. False if it is too late, or others wait for it here."""
    attempt = run_folder.locate(session.root, ref).latest()
    if attempt.number != 1 or attempt.end() or dependants_of(attempt.run) or not attempt.withdraw():
        return False
    ending.conclude(attempt, make_end("relocated", "Taken out of this queue to start on another host."))
    return True


@request
def remove(session: Session, *, refs: List[RunRef], only_relocated: bool = False) -> None:
    """Deletes records and work folders. An in-place folder, a fixed output and an archive are the user's own."""
    for ref in refs:
        run = run_folder.locate(session.root, ref)
        status = run_status.observe([run])[0]
        if only_relocated and status["reason"] != "relocated":
            continue
        if status["reason"] == "newer_format":
            run.identity()
        if status.get("ended") is False:
            raise UsageError(f"Run {run.name} is live.", "", "Stop it first, or pass --force.", "live")
        for spec in _specs(run):
            own = paths.work_folder(spec["scratch"], spec["project"], spec["id"], spec["rank"])
            if paths.is_inside(spec["work"], own) and not spec["in_place"]:
                files.remove_tree(own)
        if not ref["rank"]:
            keep_use(session.root, ref["project"], run)
        run_folder.discard(run.path)
    forget_removed([run_folder.run_named(session.root, ref["project"], ref["name"]) for ref in refs])


@request
def clean(session: Session, *, project: str, scratch: Optional[str], dry_run: bool) -> List[str]:
    """Collects what no run needs, and returns a line for each thing. Results are never among them."""
    scratch = paths.expand(scratch) if scratch else session.root
    parents = run_folder.parents_of_runs(session.root, project)
    runs = [run for parent in parents for run in run_folder.folders_in(parent)]
    statuses = run_status.observe(runs)  # which also ends the processes, containers and sessions of lost runs
    launches = {status.get("_launch") for status in statuses if not status.get("ended")}
    lines = []
    leftovers = [os.path.join(p, n) for p in parents for n in files.list_folder(p) if n.startswith((".new-", ".old-"))]
    for folder in (paths.launch_folder, paths.pack_folder):
        parent = os.path.dirname(folder(session.root, project, "any"))
        leftovers += [os.path.join(parent, name) for name in files.list_folder(parent) if name not in launches]
    for path in [*filter(_is_old, leftovers), *_unused_agents(session.root)]:
        lines.append("removed " + path)
        if not dry_run:
            files.remove_tree(path)
    ended = [run for run, status in zip(runs, statuses) if status.get("ended") and not status["_moved"]]
    copies = sum(_remove_code(run, dry_run) for run in ended)
    if copies:
        lines.append(f"removed {copies:,} files of unchanged code from ended runs")
    if not any(status.get("_unreadable") for status in statuses):
        specs = [spec for run in runs for spec in _specs(run)]
        code_in_use = {spec["snapshot"] for spec in specs if spec["snapshot"]}
        freed = snapshots.collect(paths.code_store(session.root, project), code_in_use, dry_run)
        in_use = [path for spec in specs for path in spec["data"].values()]
        met = (files.read_cache(Attempt(run, number).file(NEEDS_MET)) for run in runs for number in run.numbers())
        in_use += [copy["location"] for record in filter(None, met) for copy in record["inputs"].values()]
        for launch in filter(None, launches):
            in_use += pool.data_in_use(paths.launch_folder(session.root, project, launch))
        freed += data.collect_data(paths.data_store(scratch, project), in_use, dry_run)
        lines += [f"removed {format_size(freed)} of code and data that no run uses"] if freed else []
    return lines + cache.collect(scratch, dry_run)


def _remove_code(run: RunFolder, dry_run: bool) -> int:
    """Most runs have done this themselves, but not those of an earlier release, or those stopped just after a move."""
    attempt = run.latest()
    count = remove_code(attempt, dry_run=True) if attempt.end() else 0
    if dry_run or not count:
        return count
    with ending.turn_to_save(attempt) as is_ours:
        # A launch that takes the next slot after this look waits for the turn.
        return remove_code(attempt) if is_ours and run.top().number == attempt.number else 0


def _specs(run: RunFolder) -> List[Spec]:
    """As stored, so also those that the loader would refuse. Their code and agent are in use all the same."""
    stored = (files.read_cache(Attempt(run, number).file("spec.json")) for number in run.numbers())
    return [spec for spec in stored if spec]


def _is_old(path: str) -> bool:
    return time.time() - os.lstat(path).st_mtime > LEFTOVER_SECONDS


def _unused_agents(root: str) -> List[str]:
    """An attempt keeps the agent that it began with, whichever project it belongs to."""
    used = {os.path.dirname(host.agent_folder())}
    for run in run_folder.every_folder(root):
        if not run.numbers() or not os.path.exists(run.top().file("end.json")) or run.top().is_followed():
            used.update(os.path.dirname(spec.get("agent", "")) for spec in _specs(run)[-1:])
    cached = (os.path.join(root, "agent", name) for name in files.list_folder(os.path.join(root, "agent")))
    return [path for path in cached if path not in used and _is_old(path)]
