"""Requests that start runs."""

import errno
import os
import time
from typing import Dict, List, Optional, Tuple

from offsite.agent.lifecycle import run_status
from offsite.agent.lifecycle.summary import status_of
from offsite.agent.runs.spec import with_paths
from offsite.agent.schedulers import choose_scheduler, scheduler_named, scheduler_of
from offsite.shared import files, host, paths, processes, rented
from offsite.shared.errors import OffsiteError, UsageError, as_error, encode_error
from offsite.shared.paths import copy_top
from offsite.shared.records import run_folder
from offsite.shared.records.defaults import load_spec
from offsite.shared.records.run_folder import FORMAT, Attempt, RunFolder
from offsite.shared.replies import Launched, Probe, Rendered, RunDraft
from offsite.shared.schema import (
    NO_SCHEDULER,
    Gpus,
    JobKeys,
    LaunchFields,
    PlannedRun,
    RunRef,
    Spec,
    TargetKeys,
)
from offsite.shared.shares import fraction_of
from offsite.shared.tree.snapshots import has_snapshot, known_snapshots

from .server import Session, request

START_PATIENCE = 3.0
SYNC_EACH_UP_TO = 4


@request
def probe(
    session: Session, *, project: str, name: str, job: JobKeys, target: TargetKeys, gpus: Optional[Gpus], compare: bool
) -> Probe:
    """All that a launch needs to know of a host, in one round trip."""
    session.answer_soon()
    kind = choose_scheduler(target)
    scheduler = scheduler_named(kind, target)
    store = paths.code_store(session.root, project)
    answer: Probe = {
        "scheduler": kind,
        "is_cluster": scheduler.queues_attempts,
        "store": store,
        "data_store": paths.data_store(paths.scratch_folder(target, session.root), project),
        "snapshots": known_snapshots(store),
        "existing": run_status.observe(run_folder.runs_called(session.root, project, name)),
    }
    try:
        session.require_installed()
        container = rented.container()
        if container and not scheduler.queues_attempts:  # a cluster's jobs run elsewhere
            _probe_container(session, container, job, target, answer)
        offer = scheduler.offer(job, gpus, compare)
        if offer["room"]:
            scheduler.expect_launch()
    except (OffsiteError, OSError) as error:
        return {**answer, "error": encode_error(as_error(error))}
    return {**answer, "offer": offer}


def _probe_container(
    session: Session, container: rented.Container, job: JobKeys, target: TargetKeys, answer: Probe
) -> None:
    from offsite.shared.rented import advice

    folders = session.root, paths.scratch_folder(target, session.root)
    answer["storage"] = advice.where_files_are(*folders)
    answer["notices"] = [" ".join(each) for each in advice.warnings(container, session.host, target, *folders)]
    if job["image"] or job["dockerfile"]:
        from offsite.agent.environments.containers.engines import engine_for

        try:
            engine_for(job, target, session.root)
        except OffsiteError as error:
            raise UsageError(error.fact, error.evidence, error.hint, error.code) from None


@request
def render(session: Session, *, common: LaunchFields, runs: List[PlannedRun]) -> Rendered:
    """What `start` would do."""
    specs = [_complete(session, {**common, **run}, None, run["after"] + 1) for run in runs]
    return {"script": scheduler_named(common["scheduler"], common["target"]).render(specs), "work": specs[0]["work"]}


@request
def start(
    session: Session,
    *,
    common: LaunchFields,
    runs: List[PlannedRun],
    secrets: Dict[str, str],
    may_queue: bool,
    fresh: bool,
) -> Launched:
    return record_and_submit(session, common, runs, secrets, may_queue, fresh)


def record_and_submit(
    session: Session,
    common: LaunchFields,
    runs: List[PlannedRun],
    secrets: Dict[str, str],
    may_queue: bool,
    fresh: bool,
) -> Launched:
    """Or else leaves nothing of the launch."""
    session.require_installed()
    scheduler = scheduler_named(common["scheduler"], common["target"])
    planned = [_plan(session, {**common, **run}, fresh) for run in runs]
    check_host(planned[0][1])
    if not common["needs"]:
        scheduler.reserve(planned[0][1], may_queue)
    made: List[Attempt] = []
    try:
        for run, spec in planned:
            made.append(_record(run, spec, secrets, sync=len(planned) <= SYNC_EACH_UP_TO))
        if len(planned) > SYNC_EACH_UP_TO:
            files.sync_disk(made[0].run.path)
        for attempt in made:
            if attempt.spec["fixed_output"] and attempt.spec["rank"] == 0:
                from offsite.agent.lifecycle import fixed_output

                fixed_output.lock(attempt, fresh)
            if attempt.number > 1:
                _await_clean(Attempt(attempt.run, attempt.number - 1))
        if common["job"]["early_stop"]:
            from offsite.agent.runs.standings import forget_restarted

            forget_restarted(made)
        notices = scheduler.submit(made)
    except BaseException:
        for attempt in made:
            _undo(attempt)
        raise
    if not scheduler.queues_attempts:
        _await_start(made[0])
    first = made[0]
    if common["needs"]:
        from offsite.agent.lifecycle.needs import start_waiter

        start_waiter(first)
    return {
        "statuses": run_status.observe([each.run for each in made]) if common["needs"] else list(map(status_of, made)),
        "notices": notices,
        "gang": {"leader": first.started().get("leader"), "folder": first.run.path, "work": first.spec["work"]},
    }


@request
def set_aside(session: Session, *, refs: List[RunRef], suffix: str) -> None:
    """Frees the names of ended runs, which live on as NAME~SUFFIX."""
    for ref in refs:
        run = run_folder.locate(session.root, ref)
        if run_status.observe([run])[0].get("ended") is False:
            raise _name_taken(run)
        _rename_aside(session, ref["project"], run, suffix)


def _rename_aside(session: Session, project: str, run: RunFolder, suffix: str) -> None:
    from offsite.agent.runs.standings import follow_rename

    name, slash, trial = run.name.partition("/")
    aside = run_folder.run_named(session.root, project, name + "~" + suffix + slash + trial)
    os.rename(run.path, aside.path)
    follow_rename(run, aside)


def _plan(session: Session, draft: RunDraft, fresh: bool) -> Tuple[RunFolder, Spec]:
    after, supersedes = draft.pop("after"), draft.pop("supersedes", False)
    if draft["rank"]:
        run = run_folder.rank_of(session.root, draft["project"], draft["id"], draft["rank"])
        spec = _complete(session, draft, None, after + 1)
        if (files.read_cache(os.path.join(draft["gang"]["folder"], "run.json")) or {}).get("id") == draft["id"]:
            _share_work(spec, draft["gang"]["work"])
        return run, spec
    run = run_folder.run_named(session.root, draft["project"], draft["name"])
    identity = run.identity()
    if identity and supersedes and identity["id"] == draft["id"] and run.numbers() == [1] and run.top().withdraw():
        files.remove_tree(run.path)
        identity = None
    if identity and fresh and not after and run.top().moved():  # the run itself has been set aside where it now is
        _rename_aside(session, draft["project"], run, identity["id"][:4])
        identity = None
    if identity is None and not after:
        return run, _complete(session, draft, None, 1)
    if identity is None or identity["id"] != draft["id"] or not after:
        raise _name_taken(run)
    moved = run.top().moved()
    if moved:
        fact = f"Run {run.name} has moved to {moved['place']['host']}."
        raise UsageError(fact, "", f"Carry on with `offsite resume {run.name}`.", "moved")
    latest = run.latest()
    if latest.number != after or not latest.end():
        raise _name_taken(run)
    return run, _complete(session, draft, latest.spec, run.top().number + 1)


def _complete(session: Session, draft: RunDraft, earlier: Optional[Spec], number: int) -> Spec:
    now = time.time()
    # Release 0.1 would cancel the job of a trial that it stops, and with it the trials that share its GPU.
    known = (NO_SCHEDULER,) if fraction_of(draft["gpus"]) else (NO_SCHEDULER, "slurm", "pbs")
    own = {
        "format": FORMAT if draft["scheduler"] in known else run_folder.SPEC_FORMAT,
        "created": now,
        "run_created": earlier["run_created"] if earlier else now,
        "first_attempt": number,
        "last_attempt": number + draft["job"]["attempts"] - 1,
        "launcher": processes.identify(),
        "agent": host.agent_folder(),
    }
    return load_spec({**with_paths(draft, session.root, earlier), **own})


def _share_work(spec: Spec, work: str) -> None:
    """A rank that sees rank 0's records works in rank 0's folder, if it sees that too."""
    own = spec["work"]
    if os.path.isdir(work):
        spec["gang"] = {**spec["gang"], "shares_work": True}
        for key in ("work", "cwd", "output"):
            if paths.is_inside(spec[key], own):
                spec[key] = work + spec[key][len(own) :]


def check_host(spec: Spec) -> None:
    # This request does not wait for the upload before it, which may have failed.
    if spec["snapshot"] and not has_snapshot(spec["store"], spec["snapshot"]):
        hint = "Launch again, or resume with --sync to send today's code."
        raise OffsiteError("The run's code is not on the host.", spec["store"], hint, "snapshot_missing")
    files.make_private_folder(spec["root"])
    if not spec["in_place"]:
        files.make_private_folder(os.path.dirname(copy_top(spec)))
    free = files.free_bytes(spec["root"])
    if free is not None and free < 2**18:
        raise OSError(errno.ENOSPC, "No space left for the run's records", spec["root"])
    if spec["job"]["nodes"] > 1:
        files.make_private_folder(spec["work"])  # by which the other ranks tell whether they share the disk


def _record(run: RunFolder, spec: Spec, secrets: Dict[str, str], sync: bool) -> Attempt:
    number = spec["first_attempt"]
    if os.path.isdir(run.path) and (number > 1 or spec["rank"]):
        if not run.take_slot(number, "spec.json", spec):
            raise _name_taken(run)
    else:
        parent = os.path.dirname(run.path)
        files.make_private_folder(parent)
        draft = RunFolder(os.path.join(parent, ".new-" + files.unique_word()))
        try:
            os.mkdir(draft.path, 0o700)
            os.makedirs(Attempt(draft, number).path, 0o700)
            identity = {"format": FORMAT, "id": spec["id"], "project": spec["project"], "created": spec["created"]}
            files.write_new(os.path.join(draft.path, "run.json"), files.json_bytes(identity), sync)
            files.write_new(Attempt(draft, number).file("spec.json"), files.json_bytes(spec), sync)
            if not run_folder.rename_if_free(draft.path, run.path, sync):
                raise _name_taken(run)
        except BaseException:
            files.remove_tree(draft.path)
            raise
    attempt = Attempt(run, number, spec)
    if secrets:
        try:
            path = run.secrets_file(spec["launch"])
            if len(spec["pool"]) > 1 or (rented.container() and scheduler_of(spec).queues_attempts):
                rented.require_shared(path, run.path)
            files.write_new(path, files.json_bytes(secrets), sync)
        except (OSError, UsageError):
            _undo(attempt)
            raise
    return attempt


def _await_clean(before: Attempt) -> None:
    """A `clean` may be removing the run's code."""
    if files.exists_now(before.file("saving-1")):
        from offsite.agent.lifecycle import ending

        with ending.turn_to_save(before, patience=float("inf")):
            pass


def _undo(attempt: Attempt) -> None:
    """Unless it has started after all, in which case it is a run like any other."""
    from offsite.agent.lifecycle import ending

    try:
        if not attempt.withdraw():
            return
    except OSError:
        pass  # on a full disk, nobody else can record a start either
    ending.release_launch(attempt, cancel_rest=False)
    run_folder.discard(attempt.run.path if attempt.run.numbers() == [attempt.number] else attempt.path)


def _await_start(attempt: Attempt) -> None:
    """So that the reply can name the GPUs, and a command that cannot be run is reported at once."""
    deadline = time.monotonic() + START_PATIENCE
    alone = attempt.spec["job"]["nodes"] == 1
    while not attempt.end():
        status = attempt.progress()
        if status.get("state") == "running" or (status.get("state") and not alone):
            return
        if (status.get("waits") and not status.get("state")) or time.monotonic() > deadline + (0 if alone else 30):
            return
        time.sleep(0.004)


def _name_taken(run: RunFolder) -> OffsiteError:
    hint = "Choose another name, or pass --replace to stop that run first."
    return UsageError(f"Another launch has just taken the name {run.name}.", run.path, hint, "name_taken")
