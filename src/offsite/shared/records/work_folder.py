"""Where a run's copy begins. That is its work folder, unless it also has something from above the project."""

import os
from typing import Dict

from offsite.shared.schema import PlacedSpec


def copy_top(spec: PlacedSpec) -> str:
    work, nest = spec["work"], spec["nest"]
    return work[: -len(nest) - 1] if nest and not spec["in_place"] and work.endswith("/" + nest) else work


def git_variables(spec: PlacedSpec) -> Dict[str, str]:
    if spec["in_place"]:
        return {}
    # Or git would answer for a repository that the host happens to have further up, such as one of dotfiles.
    ceilings = [spec["scratch"], os.path.dirname(copy_top(spec)), os.environ.get("GIT_CEILING_DIRECTORIES")]
    commit = spec["git"]["commit"] if spec["git"] else None
    return dict({"OFFSITE_COMMIT": commit} if commit else {}, GIT_CEILING_DIRECTORIES=":".join(filter(None, ceilings)))
