"""Combines a script's directives, a job's keys and `scheduler_args` into the options of one request."""

from typing import Callable, List, Sequence, Tuple, cast

from offsite.shared.commands.scheduler_options import Option, directives_in, parse_options
from offsite.shared.schema import JobKeys, Spec

_UNSET = {"nodes": 0, **dict.fromkeys(("partition", "account", "qos", "cluster", "gpus", "cpus", "memory", "time"))}


def written_options(spec: Spec, marker: str, listed: str) -> Tuple[List[Option], List[Option]]:
    """The script's directives and `scheduler_args`, with one option for each item of the option `listed`."""
    script, raw = directives_in(spec["script_text"], marker), parse_options(spec["job"]["scheduler_args"], marker)
    return _split(script, listed), _split(raw, listed)


def asked_keys(spec: Spec, directives: Sequence[Option], said_anew: Sequence[str] = ()) -> JobKeys:
    """The job's keys and GPUs. One that only repeats the script's directives is None, or 0 if it is `nodes`."""
    repeated = set(spec["from_script"] if directives else ()).difference(said_anew)
    unset = {key: value for key, value in _UNSET.items() if key in repeated}
    return cast(JobKeys, {**spec["job"], "gpus": spec["gpus"], **unset})


def overlay(under: List[Option], over: List[Option], subject: Callable[[Option], str]) -> List[Option]:
    replaced = set(map(subject, over))
    return [option for option in under if subject(option) not in replaced] + over


def joined(options: Sequence[Option], name: str) -> List[Option]:
    """Some commands heed only the last of a repeated option, so lists are given as one."""
    values = [option.value or "" for option in options if option.name == name]
    return [option for option in options if option.name != name] + ([Option(name, ",".join(values))] if values else [])


def left_out(options: Sequence[Option]) -> List[str]:
    text = "Left out, because offsite keeps the log and queues the jobs itself: "
    return [text + ", ".join(option.text for option in options)] if options else []


def _split(options: Sequence[Option], name: str) -> List[Option]:
    lists = [[Option(name, v) for v in o.value.split(",")] if o.name == name and o.value else [o] for o in options]
    return [option for items in lists for option in items]
