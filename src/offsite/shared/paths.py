"""Where things are on a host."""

import os
import re
import stat

from . import rented
from .errors import OffsiteError, UsageError
from .schema import PlacedSpec, TargetKeys


def expand(path: str) -> str:
    """Expands ~ and $VARIABLES as this host knows them. A relative path is taken from the home folder."""

    def value(match: "re.Match[str]") -> str:
        name = match.group(1) or match.group(2)
        found = os.environ.get(name) or _from_login_shell(name)
        if not found:
            hint = "Use a variable that a login on the host sets, or a plain path."
            raise UsageError(f"${name} is not set on the host.", "in the path " + path, hint, "unset_variable")
        return found

    filled = os.path.expanduser(re.sub(r"\$(?:(\w+)|\{(\w+)\})", value, path))
    return os.path.normpath(os.path.join(os.path.expanduser("~"), filled))


def scratch_folder(target: TargetKeys, root: str) -> str:
    """Code is run from under it, so nobody else may be able to put any there."""
    if not target["scratch"]:
        return root
    scratch = expand(target["scratch"])
    for folder, is_ours in ((scratch, False), (os.path.join(scratch, "projects"), True)):
        status = os.stat(folder) if os.path.isdir(folder) else None
        is_open = status and status.st_mode & stat.S_IWOTH and (is_ours or not status.st_mode & stat.S_ISVTX)
        if is_open and rented.container():
            from .rented.login import ignores_modes

            is_open = not ignores_modes(folder)
        if status and (is_open or (is_ours and status.st_uid != os.getuid())):
            hint = "Give `scratch` a folder of your own, as in $SCRATCH/offsite."
            raise OffsiteError("Other users can write to the scratch folder.", folder, hint, "shared_scratch")
    return scratch


def project_folder(base: str, project: str) -> str:
    """`base` is the root for records and code, or the scratch folder for data and work."""
    return os.path.join(base, "projects", project)


def code_store(root: str, project: str) -> str:
    """Beside the records, because scratch may be purged and a run must still be resumed with its own code."""
    return os.path.join(project_folder(root, project), "code")


def data_store(scratch: str, project: str) -> str:
    return os.path.join(project_folder(scratch, project), "data")


def work_folder(scratch: str, project: str, run_id: str, rank: int = 0) -> str:
    return os.path.join(project_folder(scratch, project), "work", run_id + (f".{rank}" if rank else ""))


def launch_folder(root: str, project: str, launch: str) -> str:
    """For what the runs of one launch share, such as a job script. `clean` removes it once they have ended."""
    return os.path.join(project_folder(root, project), "launches", launch)


def pack_folder(root: str, project: str, launch: str) -> str:
    """The same, for a cluster's runs with shares of GPUs."""
    return os.path.join(project_folder(root, project), "packs", launch)


def is_inside(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def _from_login_shell(name: str) -> str:
    """Sites set such variables in /etc/profile, which a plain ssh command does not read."""
    from .tools import run_tool

    words = ["bash", "-lc", f'printf "\\0%s\\0" "${name}"']
    parts = run_tool(words, timeout=30).stdout.split("\0")
    if len(parts) < 3:
        return ""
    os.environ[name] = parts[-2]
    return parts[-2]


def container_home(scratch: str, project: str) -> str:
    """HOME in the project's containers, so a folder that every job of the project can see."""
    return os.path.join(project_folder(scratch, project), "home")


def copy_top(spec: PlacedSpec) -> str:
    """Where a run's copy begins. That is its work folder, unless it also has something from above the project."""
    work, nest = spec["work"], spec["nest"]
    return work[: -len(nest) - 1] if nest and not spec["in_place"] and work.endswith("/" + nest) else work
