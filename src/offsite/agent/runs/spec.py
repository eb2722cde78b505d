"""Completes the spec that the client has drafted with this host's paths, and answers questions about it."""

import os
from typing import Dict, Optional

from offsite.shared import host, paths
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.errors import UsageError
from offsite.shared.schema import DraftSpec, JobKeys, PlacedSpec, Spec

DEFAULT_GRACE = 30.0
MARKER = "OFFSITE_ATTEMPT_ID"


def with_paths(draft: DraftSpec, root: str, earlier: Optional[Spec]) -> PlacedSpec:
    """`earlier` is the spec of the run's last attempt on this host, whose work folder is kept."""
    job, target = draft["job"], draft["target"]
    scratch = paths.scratch_folder(target, root)
    names = {**draft["vars"], "name": draft["name"], "id": draft["id"]}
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
    return {
        **draft,
        "root": root,
        "scratch": scratch,
        "store": paths.code_store(root, draft["project"]),
        "work": work,
        "cwd": _under(work, start),
        "output": output,
        "archive": archive and os.path.join(paths.expand(archive), draft["name"]),
        "in_place": bool(job["in_place"]),
        "fixed_output": bool(job["output"]) and (bool(job["in_place"]) or not paths.is_inside(output, work)),
    }


def bucket_of(spec: Spec) -> Optional[str]:
    """The archive that the attempt's own processes upload to. Under a scheduler, rank 0 does so for all."""
    url = spec["target"]["archive"]
    if not url or "://" not in url or spec["leader_folder"]:
        return None
    from offsite.shared.stores import package_of

    return url.rstrip("/") if package_of(url) else None


def names_for(spec: PlacedSpec, number: int) -> Dict[str, str]:
    own = {"name": spec["name"], "id": spec["id"], "attempt": str(number), "output": spec["output"]}
    return {**{name: fill_text(value, own) for name, value in spec["vars"].items()}, **own}


def grace_of(job: JobKeys, limit: Optional[float] = None) -> float:
    """How long a job has between SIGTERM and SIGKILL. By default a short time limit is not spent on it."""
    if job["grace"] is not None:
        return job["grace"] if limit is None or job["grace"] < limit else limit / 2
    return DEFAULT_GRACE if limit is None else min(DEFAULT_GRACE, limit / 5)


def starts_own_tasks(spec: DraftSpec) -> bool:
    """A batch script, or a command that calls srun. Under a scheduler it runs once, and reaches other nodes itself."""
    return bool(spec["script"] or spec["calls_srun"])


def marker_of(spec: Spec, number: int) -> Dict[str, str]:
    """A variable that every process of an attempt inherits, by which they are found if nothing else is left."""
    return {MARKER: f"{spec['id']}.{number}.{spec['rank']}"}


def _is_from_here(earlier: Spec, draft: DraftSpec) -> bool:
    """A host that only shares the records may have another scratch disk, to which a move has brought the files."""
    if len(draft["pool"]) > 1 and os.path.isdir(earlier["work"]):
        return True  # the client has seen to it that these hosts share their scratch disk
    return earlier["place"]["host"] == draft["place"]["host"] or earlier["launcher"]["machine"] == host.machine()


def _under(work: str, path: str) -> str:
    return paths.expand(path) if path.startswith(("~", "$", "/")) else os.path.normpath(os.path.join(work, path))
