"""The parts from which a back end makes a job's options: the script's directives, the keys, and `scheduler_args`."""

from typing import Callable, List, NamedTuple, Optional, Sequence

from offsite.shared.commands.scheduler_options import Option
from offsite.shared.schema import Gpus, Spec


class BatchRequest(NamedTuple):
    """What every job of a launch asks for."""

    name: str
    options: List[Option]
    notices: List[str]


class AskedKeys(NamedTuple):
    """None where a key is not set, or only repeats the script's directives."""

    partition: Optional[str]
    account: Optional[str]
    qos: Optional[str]
    cluster: Optional[str]
    nodes: Optional[int]
    gpus: Optional[Gpus]
    cpus: Optional[int]
    memory: Optional[int]
    time: Optional[float]


def asked_keys(spec: Spec, directives: Sequence[Option], said_anew: Sequence[str] = ()) -> AskedKeys:
    job = spec["job"]
    names, sizes = (job["partition"], job["account"], job["qos"], job["cluster"]), (job["cpus"], job["memory"])
    repeated = set(spec["from_script"] if directives else ()).intersection(AskedKeys._fields).difference(said_anew)
    return AskedKeys(*names, job["nodes"], spec["gpus"], *sizes, job["time"])._replace(**dict.fromkeys(repeated))


def overlay(under: List[Option], over: List[Option], subject: Callable[[Option], str]) -> List[Option]:
    replaced = set(map(subject, over))
    return [option for option in under if subject(option) not in replaced] + over


def last_value(options: Sequence[Option], name: str) -> Optional[str]:
    return next((option.value for option in reversed(options) if option.name == name), None)


def left_out(options: Sequence[Option]) -> List[str]:
    text = "Left out, because offsite keeps the log and queues the jobs itself: "
    return [text + ", ".join(option.text for option in options)] if options else []
