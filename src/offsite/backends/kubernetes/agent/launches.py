"""How a launch's runs map to the pods of its Job, and how a pod shows on the volume that it lives."""

import os
from typing import List, Optional, cast

from offsite.agent.runs.shared_disk import age_of, disk_delay
from offsite.agent.schedulers.batch.job_evidence import launch_folder
from offsite.shared.compat import NotRequired, TypedDict
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Spec, Submission

LEASE = 12  # in units of the target's `timeout`
GONE = "The pod ended without a record of how, as when its node fails or all of it is killed for memory."


class Handle(Submission):
    """A launch is one Indexed Job. Each attempt is a new pod of the same index, or one for each node."""

    jobs: List[str]  # just the one
    index: int  # of the run's first node
    pack: NotRequired[List[str]]  # the names of all the runs that share its pods


class Plan(TypedDict):
    """What the pods of a launch read first."""

    launch: str
    nodes: int
    packs: List[List[str]]  # the folders of the runs that share pods


def plan_file(spec: Spec) -> str:
    return os.path.join(launch_folder(spec), "pods.json")


def handle_of(attempt: Attempt) -> Optional[Handle]:
    return cast(Optional[Handle], attempt.submission())


def indices_of(attempt: Attempt, handle: Handle) -> range:
    return range(handle["index"], handle["index"] + attempt.spec["job"]["nodes"])


def lease_seconds(spec: Spec) -> float:
    """A pod that has been unable to renew its lease for so long kills its job."""
    return LEASE * spec["target"]["timeout"]


def lease_file(attempt: Attempt) -> str:
    return attempt.file("pulse")


def may_be_running(attempt: Attempt) -> bool:
    """Of one node of an attempt that has no end. The margin is for the kill, and for the nodes' clocks."""
    age = age_of(lease_file(attempt))
    return age is not None and age < 1.25 * lease_seconds(attempt.spec) + disk_delay(attempt.path)
