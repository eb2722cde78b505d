"""In a Kubernetes pod, only what is on a volume lasts."""

import os

from offsite.shared import files, paths
from offsite.shared.errors import UsageError
from offsite.shared.schema import POD_VARIABLE


def require_lasting(what: str, path: str) -> None:
    """Any other host keeps all its files."""
    if POD_VARIABLE in os.environ and not _is_on_a_volume(os.path.realpath(path)):
        fact = f"{what} is not on a volume, so what is written there would go with the pod."
        raise UsageError(fact, path, f"Choose a folder under {os.path.dirname(os.environ['HOME'])}.", "not_on_volume")


def _is_on_a_volume(path: str) -> bool:
    mounts = (line.split() for line in files.text_or_empty("/proc/self/mountinfo").splitlines())
    if any("kubernetes.io~empty-dir" in mount[3] and paths.is_inside(path, mount[4]) for mount in mounts):
        return False
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return all(os.stat(path).st_dev != os.stat(own).st_dev for own in ("/", "/dev", "/dev/shm"))
