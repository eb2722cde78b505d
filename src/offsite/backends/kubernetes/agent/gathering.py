"""Kubernetes places pods one by one, so runs on several nodes can hold what another lacks. The oldest goes first."""

import contextlib
import os

from offsite.agent.runs.shared_disk import age_of
from offsite.shared import files
from offsite.shared.schema import Spec

FORGOTTEN_SECONDS = 3600


def is_behind_another(spec: Spec, fresh_seconds: float) -> bool:
    """Says that this run waits for pods, and tells whether an older one has said so lately."""
    folder, own = os.path.join(spec["root"], "gathering"), f"{spec['created']:.3f}-{spec['id']}"
    with contextlib.suppress(OSError):
        files.make_private_folder(folder)
        files.touch(os.path.join(folder, own))
        for path in (os.path.join(folder, name) for name in files.list_folder(folder) if name < own):
            age = age_of(path)
            if age is not None and age < fresh_seconds:
                return True
            if age is not None and age > FORGOTTEN_SECONDS:
                files.remove(path)
    return False
