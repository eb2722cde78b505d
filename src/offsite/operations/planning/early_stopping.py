"""Checks --early-stop and --mean-over against the trials that they are for."""

import math
from collections.abc import Iterator, Sequence

from offsite.config.keys import Job
from offsite.config.text import suggestion
from offsite.shared.errors import UsageError
from offsite.shared.metrics.halving import group_of
from offsite.shared.schema import PlannedRun, Spec


def check_early_stopping(job: Job, planned: Sequence[PlannedRun], earlier: Spec | None) -> Iterator[str]:
    """`earlier` is the spec of the run that is resumed or repeated, perhaps without the rest of its sweep."""
    asked = " and ".join(["--early-stop"] * job.early_stop + ["--mean-over"] * bool(job.mean_over))
    if "/" not in planned[0]["name"]:
        if planned[0].get("settings") is None:
            hint = f"Add --grid, --search or --sweep, or leave out {asked}."
            raise UsageError(f"This is a single run, but {asked} can only compare the trials of a sweep.", "", hint)
        yield f"This trial runs by itself, so the sweep's {asked} will have no effect."
        return
    if job.early_stop and not job.metric:
        hint = "Name the number that your program prints, as in --metric val_loss or --metric max:accuracy."
        raise UsageError("--early-stop needs a metric to judge the trials by.", "", hint)
    if job.early_stop and not 1 < job.early_stop_factor < math.inf:
        fact = f"`early_stop_factor` must be a number above 1, and is {job.early_stop_factor:g}."
        raise UsageError(fact, "", "With 3, the best third of the trials goes on each time. With 2, half of them do.")
    known = dict.fromkeys(key for each in planned for key in each.get("settings") or ())
    for key in job.mean_over:
        if key not in known and not (earlier and key in earlier["job"]["mean_over"]):
            fact = f"--mean-over names `{key[:80]}`, which is no setting of the sweep."
            raise UsageError(fact, "", suggestion(key, known), "no_setting")
    if job.mean_over and not earlier and len(planned) > 1:
        groups, over = len({group_of(each.get("settings"), job.mean_over) for each in planned}), job.mean_over
        if groups == len(planned):
            yield f"No two trials differ in {' and '.join(over)} alone, so each mean is of one trial."
        elif groups == 1 and job.early_stop and not job.sweep:  # `method: bayes` adds the others later
            yield f"The trials differ only in {' and '.join(over)}, so --early-stop has no other group to compare with."
