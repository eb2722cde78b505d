"""Reads what `spool list` prints."""

from typing import List

from offsite.agent.schedulers.batch.listing import ENDED, RUNNING, WAITING, ListedJob, tag_in

# A state that is not known here counts as waiting, because only proof may end a run.
PHASES = {"running": RUNNING, "done": ENDED, "cancelled": ENDED}


def parse_jobs(text: str) -> List[ListedJob]:
    jobs = []
    for job_id, state, name in (line.split("|", 2) for line in text.splitlines()):
        index = job_id.partition(".")[2]
        job = ListedJob(job_id, PHASES.get(state, WAITING), state, name, tag_in(name), int(index) if index else None)
        if job.phase == WAITING:
            job = job._replace(reason="pending", message="Waiting for a slot of the spool.")
        jobs.append(job._replace(cause="cancelled" if state == "cancelled" else None))
    return jobs
