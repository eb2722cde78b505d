"""A run's folder, which is the truth about it. docs/records.md describes the files.

Records need no locks. Each decision is one file that only its first writer can create: the folder `attempts/N` (who
launches or moves the run next), `started.json` (whether attempt N runs) and `end.json` (how it ended).
"""

import contextlib
import errno
import os
import time
from typing import Any, Callable, Dict, List, Optional, Union

from offsite.shared import agent_log, files, paths, rented
from offsite.shared.compat import Unpack
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.schema import (
    STORE_ACCESS,
    End,
    Given,
    Moved,
    Progress,
    RunIdentity,
    RunRef,
    Spec,
    Started,
    Submission,
)

from .defaults import load_spec, with_inputs
from .endings import make_end

FORMAT = 1
# Of a spec whose scheduler release 0.1 does not know. It then refuses that one run, and still lists the host's others.
SPEC_FORMAT = 2
NEEDS_MET = "needs.json"
UNARCHIVED = "unarchived.json"


class Attempt:
    def __init__(self, run: "RunFolder", number: int, spec: Optional[Spec] = None) -> None:
        self.run = run
        self.number = number
        self.path = os.path.join(run.path, "attempts", str(number))
        self.log = self.file("log")
        self.notes = self.file("notes")
        self._spec = spec

    def file(self, name: str) -> str:
        return self.path + os.sep + name

    def _current(self, name: str, read: Callable[[str], Optional[Any]] = files.read_cache) -> Optional[Any]:
        """A record that another host may just have written. By default a damaged one counts as absent."""
        path = self.file(name)
        return read(path) or (read(path) if files.exists_now(path) else None)

    @property
    def spec(self) -> Spec:
        if self._spec is None:
            try:
                stored = self.run.read(self.file("spec.json"), SPEC_FORMAT)
            except OffsiteError:  # the host that has taken a trial replaces its spec, whose old size may be cached
                files.look_up_again(self.file("spec.json"))
                stored = self.run.read(self.file("spec.json"), SPEC_FORMAT)
            if stored is None:
                raise self.run.damaged(self.file("spec.json") + " is missing")
            self._spec = load_spec(stored)
            met = self._current(NEEDS_MET) if self._spec["needs"] else None
            if met:
                self._spec = with_inputs(self._spec, met["inputs"])
                self._spec["needs"] = []
        return self._spec

    @property
    def first(self) -> "Attempt":
        """The first attempt of the same launch, which holds what the launch's attempts share."""
        return Attempt(self.run, self.spec["first_attempt"])

    @property
    def arguments(self) -> List[str]:
        """How a keeper or a watchdog is told which attempt it is for."""
        return [self.run.path, str(self.number), self.spec["launch"]]

    def of_rank(self, rank: int) -> "Attempt":
        """A further rank that a scheduler has started keeps its records inside rank 0's."""
        return Attempt(RunFolder(self.file(os.path.join("ranks", str(rank)))), self.number)

    def submission(self) -> Optional[Submission]:
        """The scheduler's handle on the launch; absent until it has accepted it."""
        return self.first._current("submission.json")

    def record_submission(self, handle: Submission, sync: bool = True) -> None:
        files.replace_json(self.first.file("submission.json"), handle, sync)

    def awaits_others(self) -> bool:
        """Whether it is live, and has yet to be let go after the runs that it needs."""
        may_be_held = self.spec["job"]["needs"] or self.spec["inputs"]
        waits = self.spec["needs"] or (may_be_held and (self.submission() or {}).get("held"))
        return bool(waits) and "keeper" not in self.started() and not self.end()

    def started(self) -> Started:
        """Empty until it has started or been withdrawn."""
        return self._current("started.json") or Started()

    def claim_start(self, owner: Started) -> bool:
        return files.create_json(self.file("started.json"), {**owner, "at": time.time()})

    def withdraw(self) -> bool:
        """True if the attempt has not started, and now never will."""
        return self.claim_start({"withdrawn": True}) or bool(self.started().get("withdrawn"))

    def progress(self) -> Progress:
        return self._current("status.json") or Progress()

    def update_progress(self, **fields: Unpack[Progress]) -> None:
        files.replace_json(self.file("status.json"), {**self.progress(), **fields}, sync=False)

    def given(self) -> Optional[Given]:
        return files.read_cache(self.file("given.json"))

    def end(self) -> Optional[End]:
        try:
            return self._current("end.json", files.read_json)
        except ValueError:
            damaged = make_end("damaged_record", "The record of the attempt's end cannot be read.")
            return {**(self.outcome() or damaged), "next": False, "at": None}

    def outcome(self) -> Optional[End]:
        """What the supervisor saw, if it lived to write it down."""
        return files.read_cache(self.file("outcome.json"))

    def is_followed(self) -> bool:
        """Whether it has ended, and another attempt follows."""
        end = self.end()
        return bool(end and end.get("next"))

    def moved(self) -> Optional[Moved]:
        """A move takes an attempt's slot with `moved.json`, which holds the new `place`, in place of a spec."""
        return self.run.read(self.file("moved.json"))

    def request_stop(self, end: Optional[End] = None) -> None:
        """`end` is the `make_end` to record, if it is not the user who asks."""
        if end:
            files.create_json(self.first.file("stop"), end)
        else:
            open(self.first.file("stop"), "ab").close()  # empty, so that a full disk has room for it

    def stop_requested(self) -> Optional[End]:
        path = self.first.file("stop")
        if not files.exists_now(path):
            return None
        return files.read_cache(path) or make_end("stopped", "Stopped on request.")

    def note(self, text: str) -> None:
        """Tells the user something, apart from the job's own output."""
        with contextlib.suppress(OSError), open(self.notes, "ab") as notes:  # a full disk must not stop the clean-up
            notes.write(text.encode("utf-8", "replace") + b"\n")

    def follow_on(self) -> "Attempt":
        """The next attempt of the same launch. Anyone who sees an end with `next` may create it."""
        self.run.take_slot(self.number + 1, "spec.json", self.spec)
        return Attempt(self.run, self.number + 1)


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        # A listing makes thousands of these, and os.path is slow.
        self.name = path[max(path.rfind("/"), path.rfind(os.sep)) + 1 :].replace("+", "/")
        self.summary = path + os.sep + "summary.json"

    def identity(self) -> Optional[RunIdentity]:
        """None if there is no such run."""
        return self.read(os.path.join(self.path, "run.json"))

    def identity_if_sound(self) -> Optional[RunIdentity]:
        """Whatever its format, and None if it is damaged."""
        return files.read_cache(os.path.join(self.path, "run.json"))

    def read(self, path: str, newest: int = FORMAT) -> Optional[Any]:
        try:
            record = files.read_json(path)
        except ValueError as error:
            raise self.damaged(f"{path}: {error}") from None
        if record and record.get("format", FORMAT) > newest:
            evidence = f"{path} has format {record['format']}; this offsite reads up to {newest}"
            fact = f"Run {self.name} was written by a newer offsite."
            raise OffsiteError(fact, evidence, "Upgrade offsite. The run is left untouched.", "newer_format")
        return record

    def damaged(self, evidence: str) -> OffsiteError:
        hint = "Its files are left as they are. `--name NAME --fresh` sets it aside."
        return OffsiteError(f"A record of run {self.name} is damaged.", evidence, hint, "damaged_record")

    def numbers(self) -> List[int]:
        return sorted(int(name) for name in files.list_folder(os.path.join(self.path, "attempts")) if name.isdigit())

    def top(self) -> Attempt:
        """The highest slot, which may hold a move."""
        numbers = self.numbers()
        if not numbers:
            raise self.damaged(self.path + " holds no attempt")
        top = Attempt(self, numbers[-1])
        if not os.path.isdir(top.path):
            files.look_up_again(top.path)
        return top

    def latest(self) -> Attempt:
        """The attempt that is live, or else the last that was."""
        attempt = self.top()
        while attempt.moved():
            attempt = Attempt(self, attempt.number - 1)
        while attempt.is_followed():
            attempt = attempt.follow_on()
        return attempt

    def take_slot(self, number: int, name: str, record: Union[Spec, Moved]) -> bool:
        """Creates `attempts/NUMBER` with one record in it. False if someone else did."""
        draft = os.path.join(self.path, "attempts", ".new-" + files.unique_word())
        try:
            os.mkdir(draft, 0o700)
            files.write_new(os.path.join(draft, name), files.json_bytes(record))
            return rename_if_free(draft, Attempt(self, number).path)
        finally:
            files.remove_tree(draft)

    def secrets_file(self, launch: str) -> str:
        return rented.secrets_file(os.path.join(self.path, "secrets-" + launch))


def read_secrets(attempt: Attempt) -> Dict[str, str]:
    owner = RunFolder(attempt.spec["leader_folder"] or attempt.run.path)
    secrets: Dict[str, str] = files.read_json(owner.secrets_file(attempt.spec["launch"])) or {}
    agent_log.hide(secrets.values())
    secrets.pop(STORE_ACCESS, None)
    return secrets


def rename_if_free(draft: str, final: str, sync: bool = True) -> bool:
    """Renames a folder, unless one with content is in the way."""
    try:
        os.rename(draft, final)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            return False
        raise
    if sync:
        files.sync_folder(os.path.dirname(final))
    return True


def discard(path: str) -> None:
    """Removes a run's or an attempt's folder so that nobody sees half of it."""
    hidden = os.path.join(os.path.dirname(path), ".old-" + files.unique_word())
    os.rename(path, hidden)
    files.remove_tree(hidden)


def runs_folder(root: str, project: str) -> str:
    return os.path.join(paths.project_folder(root, project), "runs")


def run_named(root: str, project: str, name: str) -> RunFolder:
    return RunFolder(os.path.join(runs_folder(root, project), name.replace("/", "+")))


def runs_called(root: str, project: str, name: str) -> List[RunFolder]:
    """The run of that name, or the trials of that sweep."""
    run = run_named(root, project, name)
    if os.path.isdir(run.path):
        return [run]
    parent, prefix = os.path.dirname(run.path), os.path.basename(run.path) + "+"
    return [RunFolder(os.path.join(parent, n)) for n in sorted(files.list_folder(parent)) if n.startswith(prefix)]


def ranks_folder(root: str, project: str) -> str:
    """On plain hosts each further rank keeps records of its own, which are not listed as runs."""
    return os.path.join(paths.project_folder(root, project), "ranks")


def rank_of(root: str, project: str, run_id: str, rank: int) -> RunFolder:
    return RunFolder(os.path.join(ranks_folder(root, project), f"{run_id}.{rank}"))


def folders_in(parent: str) -> List[RunFolder]:
    return [RunFolder(parent + os.sep + name) for name in files.list_folder(parent) if not name.startswith(".")]


def parents_of_runs(root: str, project: str) -> List[str]:
    return [runs_folder(root, project), ranks_folder(root, project)]


def every_folder(root: str) -> List[RunFolder]:
    """Of every project, and the further ranks too."""
    projects = files.list_folder(os.path.join(root, "projects"))
    return [run for project in projects for parent in parents_of_runs(root, project) for run in folders_in(parent)]


def locate(root: str, ref: RunRef) -> RunFolder:
    if ref.get("rank"):
        run = rank_of(root, ref["project"], str(ref["id"]), ref["rank"])
    else:
        run = run_named(root, ref["project"], ref["name"])
    if ref["id"] is None and os.path.isdir(run.path) and not run.identity_if_sound():
        return run  # too damaged to have an id, but it can still be set aside or removed
    identity = run.identity()
    if (identity.get("id") if identity else None) != ref["id"]:
        raise UsageError(f"Run {ref['name']} is no longer on the host.", run.path, "See `offsite ps`.", "no_run")
    return run
