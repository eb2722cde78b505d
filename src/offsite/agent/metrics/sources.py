"""Which logs and which metrics files are a run's own."""

import os
from typing import List

from offsite.shared import files
from offsite.shared.metrics.sources import Source, existing, metrics_files
from offsite.shared.paths import is_inside
from offsite.shared.records.run_folder import Attempt


def logs_of(latest: Attempt, has_ended: bool) -> List[Source]:
    earlier = [Attempt(latest.run, number).log for number in range(1, latest.number)]
    if not has_ended:
        files.exists_now(latest.log)  # for its size, on a network disk
    return existing(earlier, True, True) + existing([latest.log], True, has_ended)


def files_of(latest: Attempt) -> List[Source]:
    """From the archive, once the work folder has been purged."""
    spec = latest.spec
    if not spec["job"]["metrics_file"]:
        return []
    from offsite.agent.results.listing import OWNER
    from offsite.shared.tree.layout import read_layout

    end = latest.end()
    has_succeeded = bool(end and end["state"] == "succeeded")
    found, layout = metrics_files(spec, has_succeeded), read_layout(latest.run.path)
    ended_at = os.stat(latest.file("end.json")).st_mtime if end else float("inf")

    def is_own(file: Source) -> bool:
        """Not one that was sent as code, nor one that another run wrote in a folder that they share."""
        if is_inside(file.path, spec["work"]) and not spec["in_place"]:
            return not layout.is_code(os.path.relpath(file.path, spec["work"]), file.path)
        return int(spec["run_created"]) <= file.mtime / 1e9 <= ended_at

    own, archive = list(filter(is_own, found)), spec["archive"]
    if not own and archive and (files.read_cache(os.path.join(archive, OWNER)) or {}).get("id") == spec["id"]:
        return metrics_files(spec, has_succeeded, archive)
    return own
