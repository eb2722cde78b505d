"""An attempt's settings: plain data that the client drafts and the agent completes with this host's paths.

From the client:
  id, name, project   the run; a trial's name is SWEEP/NN, and it has `label` and `settings`
  launch              a random id, shared by the runs and attempts of one launch
  place               where the run is, as the client knows it; `place["host"]` is the name that the user gave
  scheduler           direct, or the name of a batch scheduler
  job, target         every configuration key; durations in seconds, sizes in bytes
  request             the job's table and flags as written, which `resume` builds on
  command             a string for bash or a list of words, placeholders not yet filled
  command_name        a short name for it
  script              the path of the user's own batch script under the work folder, or None; and `script_text`
  from_script         the job keys whose values are that script's own
  calls_srun          whether the command, or a shell script that it names, does
  excerpts            for `resume`: the lines of the command's scripts that name GPUs, launchers or a scheduler
  vars, words         placeholders that stand for one value, and for several words
  config, config_text for {{config}}: a path under the work folder, or a trial's content
  gpus                {"count": N or "all", "type": T or None} for each node, or None if not asked for
  snapshot, git, skipped, subfolder, data    the code, its commit, what was left out, where to start, the data
  nest                where the project lies in a copy that begins above it
  dependency_files, default_index            what the environment is built from, and pip's index if no other is set
  guessed_requirements                       whether offsite chose the dependency file, and so may pass it over
  rank, gang          for several nodes: this one's rank; `token`, and on plain hosts `places` and rank 0's `leader`
From the agent:
  format, created, run_created, first_attempt, last_attempt, agent, launcher (the process that launched)
  root, scratch, store, work, cwd, output, archive    absolute paths; archive may be None
  in_place, fixed_output                              whether work and output are the user's own folders
"""

import os
from typing import Dict, Optional

from offsite.shared import host, paths
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.errors import UsageError
from offsite.shared.wire import Json

DEFAULT_GRACE = 30.0


def with_paths(draft: Json, root: str, earlier: Optional[Json]) -> Json:
    """`earlier` is the spec of the run's last attempt on this host, whose work folder is kept."""
    job, target = draft["job"], draft["target"]
    scratch = paths.scratch_folder(target, root)
    names = dict(draft["vars"], name=draft["name"], id=draft["id"])
    if job["in_place"]:
        work = paths.expand(fill_text(job["in_place"], names))
        if not os.path.isdir(work):
            raise UsageError("The folder for --in-place is not on the host.", work, "Check the path.", "no_folder")
    elif earlier and not earlier["in_place"] and _is_from_here(earlier, draft):
        work = earlier["work"]
    else:
        work = paths.work_folder(scratch, draft["project"], draft["id"], draft["rank"])
        work = os.path.normpath(os.path.join(work, draft.get("nest", "")))
    output = _under(work, fill_text(job["output"] or "outputs", names))
    archive = target["archive"] if target["archive"] and "://" not in target["archive"] else None
    start = job["cwd"] or ("" if job["in_place"] else draft["subfolder"])
    return dict(
        draft,
        root=root,
        scratch=scratch,
        store=paths.code_store(root, draft["project"]),
        work=work,
        cwd=_under(work, start),
        output=output,
        archive=archive and os.path.join(paths.expand(archive), draft["name"]),
        in_place=bool(job["in_place"]),
        fixed_output=bool(job["output"]) and (bool(job["in_place"]) or not paths.is_inside(output, work)),
    )


def grace_of(job: Json, limit: Optional[float] = None) -> float:
    """How long a job has between SIGTERM and SIGKILL. By default a short time limit is not spent on it."""
    if job["grace"] is not None:
        return float(job["grace"] if limit is None or job["grace"] < limit else limit / 2)
    return DEFAULT_GRACE if limit is None else min(DEFAULT_GRACE, limit / 5)


def starts_own_tasks(spec: Json) -> bool:
    """A batch script, or a command that calls srun. Under a scheduler it runs once, and reaches other nodes itself."""
    return bool(spec["script"] or spec.get("calls_srun"))


def marker_of(spec: Json, number: int) -> Dict[str, str]:
    """A variable that every process of an attempt inherits, by which they are found if nothing else is left."""
    return {"OFFSITE_ATTEMPT_ID": "{}.{}.{}".format(spec["id"], number, spec["rank"])}


def _is_from_here(earlier: Json, draft: Json) -> bool:
    """A host that only shares the records may have another scratch disk, to which a move has brought the files."""
    return bool(earlier["place"]["host"] == draft["place"]["host"] or earlier["launcher"]["machine"] == host.machine())


def _under(work: str, path: str) -> str:
    return paths.expand(path) if path.startswith(("~", "$", "/")) else os.path.normpath(os.path.join(work, path))
