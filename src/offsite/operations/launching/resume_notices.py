"""What `resume` is about to do that its user may not expect."""

import contextlib
from collections.abc import Iterator

from offsite.channel import requests
from offsite.operations.planning.resolved_job import snapshot_for
from offsite.shared.errors import OffsiteError
from offsite.shared.tree.entries import read_tree
from offsite.shared.tree.snapshots import code_of

from .launch import Launch

NAMES_SHOWN = 6


def resume_notices(launch: Launch, is_sweep: bool) -> Iterator[str]:
    if edited := _edited_since(launch):
        yield (
            f"warning: {_some(edited)} {'has' if len(edited) == 1 else 'have'} changed since {launch.name} was sent. "
            "It resumes with its own, earlier code; add --sync to send today's."
        )
    if is_sweep and (stopped := [found.name for found in launch.earlier if found.status["state"] == "stopped"]):
        yield f"The trials that were stopped run again too: {_some(stopped)}. To avoid that, resume others by name."


def _some(names: list[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _edited_since(launch: Launch) -> list[str]:
    """For a `resume` that keeps the run's code: the changed files, then the new and the deleted. Empty if unknown."""
    spec, resolved = launch.submission.earlier, launch.resolved
    if not spec or not spec["snapshot"] or resolved.job.ref:
        return []
    with contextlib.suppress(OffsiteError):  # neither today's files nor this answer are needed to resume
        today = snapshot_for(resolved.job, launch.workspace.project, resolved.request.script)
        if today and today.id != spec["snapshot"]:
            items = launch.earlier[0].channel.stream(
                requests.tree.snapshot_entries(store=spec["store"], snapshot=spec["snapshot"])
            )
            then, now = code_of(read_tree(items)), today.entries
            changed = [path for path in now if path in then and then[path].content != now[path].content]
            return [*sorted(changed), *sorted(now.keys() ^ then.keys())]
    return []
