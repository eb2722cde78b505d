"""All that offsite knows of a container that is reached as an ssh host, as RunPod and Vast.ai rent them out.

Only a login as root counts, so neither this machine nor a Kubernetes pod does. An ordinary host loads only this file.
"""

import json
import os
from typing import Dict, Optional

from offsite.shared.compat import TypedDict
from offsite.shared.errors import UsageError
from offsite.shared.schema import Spec

# Goes before START_PYTHON, and is as plain. The image's Python may need the image's libraries.
FIND_IMAGE_PYTHON = (
    "if [ -O / ] && [ -e /.dockerenv -o -e /run/.containerenv ]; then "
    'export OFFSITE_LOGIN_PATH="$PATH" OFFSITE_LOGIN_LD_LIBRARY_PATH="${LD_LIBRARY_PATH-}"; '
    'of() { grep -asz "^$1=" /proc/1/environ | xargs -0 | cut -d= -f2-; }; '
    'p=$(of PATH); PATH="${p:+$p:}$PATH:/venv/main/bin:/opt/venv/bin:/opt/conda/bin"; '
    'p=$(of LD_LIBRARY_PATH); export LD_LIBRARY_PATH="${p:-${LD_LIBRARY_PATH-}}"; '
    "fi; "
)


class Container(TypedDict):
    """What login.py has found out. Every process of the agent inherits it."""

    provider: str  # empty if it is not known, as the next is
    rental: str  # the provider's id, which a stop does not change
    start: str  # differs after each stop
    volumes: Dict[str, str]  # the file system of each disk that outlasts a stop, by its mount point
    default_volume: Optional[str]
    has_moved_root: bool  # from the default to the volume
    has_variables: bool  # whether the image's could be read


def container() -> Optional[Container]:
    """None on any other host."""
    found: Optional[Container] = json.loads(os.environ.get("OFFSITE_RENTAL") or "null")
    return found


def volume_kind(path: str) -> Optional[str]:
    """The file system of the volume that holds it, if one does."""
    here = container()
    volumes = here["volumes"] if here else {}
    tops = [top for top in volumes if (os.path.realpath(path) + "/").startswith(top + "/")]
    return volumes[max(tops)] if tops else None


def is_on_volume(path: str) -> bool:
    return volume_kind(path) is not None


def goes_with_volume(spec: Spec) -> bool:
    """Whether a container that is given the run's root has all of the run."""
    return "container" in spec["launcher"] and spec["work"].startswith(spec["root"] + "/")


def secrets_file(usual: str) -> str:
    """A network volume can show every file to everyone. A run's secrets then stay on the container's own disk."""
    folder, name = os.path.split(usual)
    if not is_on_volume(folder) or os.path.exists(usual):
        return usual
    private = f"/run/offsite-{name}-{os.path.basename(folder)}"
    return private if os.path.exists(private) or (os.path.isdir(folder) and os.stat(folder).st_mode & 0o077) else usual


def require_shared(secrets: str, run_folder: str) -> None:
    """For runs that another container may start."""
    if os.path.dirname(secrets) != run_folder:
        fact = "These hosts cannot share secrets, because their volume shows every file to everyone."
        raise UsageError(fact, run_folder, "Run on one host, or choose a `root` that heeds chmod.", "open_volume")
