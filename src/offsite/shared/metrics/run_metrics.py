"""The metrics of one run, from its metrics files or else from its logs."""

import math
from typing import List, Sequence

from offsite.shared.logs.lines import read_end
from offsite.shared.metrics.answers import Choices, MetricNames
from offsite.shared.records.defaults import JOB
from offsite.shared.schema import Spec

from .answers import Readings, RunAnswer
from .in_files import names_in_file
from .in_logs import likeliest_first, names_in_log
from .series import PIECE_BYTES, Series
from .sources import Source

SEARCHED_BYTES = 16 * 2**20  # for names, at the end of each log
# They change nothing that the job computes, or `Choices` has them in another form.
NOT_CHOICES = frozenset(
    {"vars", "env", "data", "inputs", "needs", "ref", "sweep", "parallel", "metric", "metrics_file", "tags", "note"}
    | {"secrets", "notify", "hints", "results", "pull", "bwlimit", "tmux", "force", "gpu_ids", "keep"}
    | {"mean_over", "early_stop", "early_stop_after", "early_stop_factor"}
)


class RunMetrics:
    def __init__(self, spec: Spec, attempts: int, files: List[Source], logs: List[Source]) -> None:
        self.spec, self.attempts, self.files, self.logs = spec, attempts, files, logs

    def names_found(self) -> MetricNames:
        return {"own_metric": self.spec["job"]["metric"], "names": self.names()}

    def names(self) -> List[str]:
        found = []
        for source in self.files:
            with open(source.path, "rb") as file:
                start = file.read(PIECE_BYTES)
            end = read_end(source.path, PIECE_BYTES) if source.size > PIECE_BYTES else b""
            found += names_in_file(start + b"\n" + end)
        for source in [] if found else self.logs:
            found += names_in_log(read_end(source.path, SEARCHED_BYTES))
        return likeliest_first(found)

    def read(self, names: Sequence[str], points: int, deadline: float = math.inf) -> RunAnswer:
        """With curves of about so many `points`, if that is not 0."""
        job = self.spec["job"]
        return {
            "choices": _choices(self.spec),
            "own_metric": job["metric"],
            "unmatched": None if self.files else job["metrics_file"],
            "metrics": {name: self.read_one(name, points, deadline) for name in names},
        }

    def read_one(self, name: str, points: int, deadline: float) -> Readings:
        for sources in (self.files, self.logs) if self.files else (self.logs,):
            readings = self.read_from(sources, name, points, deadline)
            if readings["summary"]["count"] or not readings["summary"]["is_complete"]:
                return readings
        longer = readings["summary"]["longer_names"]
        if longer:
            readings = self.read_one(longer[0], points, deadline)
            readings["summary"]["longer_names"] += longer[1:]
        return readings

    def read_from(self, sources: List[Source], name: str, points: int, deadline: float) -> Readings:
        return readings_of(Series(name, self.attempts).updated(sources, deadline), points)


def readings_of(series: Series, points: int) -> Readings:
    return {"summary": series.summary(), "curve": series.curve(points) if points else None}


def _choices(spec: Spec) -> Choices:
    job, git = spec["job"], spec["git"]
    commit = git["commit"] if git else None
    return {
        "command": spec["command"],
        "trial": spec["settings"] or {},
        "vars": spec["vars"],
        "env": job["env"],
        "options": {
            key: value for key, value in job.items() if value != JOB.get(key, value) and key not in NOT_CHOICES
        },
        "commit": commit,
        "snapshot": spec["snapshot"] if not git or not commit or git["changed"] else None,
        "inputs": spec["inputs"],
        "data": spec["data"],
    }
