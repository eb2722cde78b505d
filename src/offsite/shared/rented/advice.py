"""What the user is told about a rented container."""

from typing import Iterator, Mapping, Tuple

from offsite.shared.errors import OffsiteError
from offsite.shared.schema import TargetKeys

from . import Container, container, is_on_volume
from .login import DEFAULT_ROOT

RUNPOD_PROXY = "ssh.runpod.io"


def where_files_are(root: str, scratch: str) -> str:
    here = container()
    # The default cannot be told from the same value in a file, so the change is always named.
    change = f", in place of {DEFAULT_ROOT}" if here and here["has_moved_root"] else ""
    return _with_disk(root) + change + (" and " + _with_disk(scratch) if scratch != root else "")


def _with_disk(folder: str) -> str:
    return folder + (" (on the volume)" if is_on_volume(folder) else " (on the container's own disk)")


def warnings(here: Container, name: str, target: TargetKeys, root: str, scratch: str) -> Iterator[Tuple[str, str]]:
    """Each is a fact and its cure. `name` is the user's for the host."""
    if not here["provider"] and target["root"] != DEFAULT_ROOT:  # a lab's own container, whose user has chosen
        return
    volume = here["default_volume"] or next(iter(here["volumes"]), None)
    folders = {"root": root, "scratch": scratch}
    exposed = [key for key in ("root", "scratch") if not is_on_volume(folders[key])]
    if exposed:
        losses = {"RunPod": "A stop of {} wipes", "Vast.ai": "Destroying {} wipes"}  # whose stop keeps the disk
        loss = losses.get(here["provider"], "A stop of {} can wipe").format(name)
        fact = f"{loss} the results, because {folders[exposed[0]]} is on no volume."
        cure = "Pull them first, or rent a container with a volume at /workspace."
        if volume:
            cure = f'Pull them first. For new runs, give the target {exposed[0]} = "{volume}/.offsite".'
        if not here["provider"]:
            cure += ' If it is no rental, root = "/root/.offsite" turns these warnings off.'
        if exposed[0] == "root" and target["root"] == DEFAULT_ROOT and here["default_volume"]:
            fact += " It stays in use while it holds runs."
        yield fact, cure
    if not here["has_variables"]:
        fact = f"The variables of {name}'s image cannot be read, as happens when sshd is its first process."
        yield fact, "Pass those that the job needs with --env, or start it with: bash -c '/usr/sbin/sshd -D & wait'"


def no_containers_inside(evidence: str) -> Tuple[str, str, str]:
    fact = "`image` and `dockerfile` cannot be used here: this host is itself a container, and cannot start another."
    return fact, evidence, "Rent the container with that image, and leave the key out for this target."


def fit_cure(error: OffsiteError, name: str, ssh: Mapping[str, str]) -> None:
    """Rewords the error of a login, if ssh's settings for the host are like those of a rental."""
    if ssh.get("hostname") == RUNPOD_PROXY:
        error.fact = f"{name} is RunPod's ssh proxy, which carries only an interactive shell."
        error.hint = (
            "Expose TCP port 22 on the pod. Put the address and the port of `SSH over exposed TCP`, from its Connect "
            "tab, in ~/.ssh/config, with `User root`."
        )
        error.code = "ssh_proxy"
        return
    is_on_vast = ssh.get("hostname", "").endswith(".vast.ai")
    if not is_on_vast and (ssh.get("user") != "root" or ssh.get("port", "22") == "22"):
        return
    if error.code == "host_key_changed":
        error.hint = "A rented container gets a new key at each stop. Find out whether this change is expected."
    elif error.code == "host_key_unknown":
        error.hint += " A rented container counts as new at each new port. RunPod prints its key in the pod's log."
    else:
        place = "its ssh button on Vast.ai" if is_on_vast else "its Connect tab on RunPod or its ssh button on Vast.ai"
        error.hint = (
            f"If {name} is a rented container, check that it is running. A stop can change its address and port: "
            f"compare {ssh['hostname']} and {ssh['port']}, in ~/.ssh/config, with {place}."
        )
        error.code = "address_closed"
