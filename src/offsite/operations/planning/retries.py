"""Checks `retry_on`: each word must be something after which the host can start another attempt."""

import re

import msgspec

from offsite.config.keys import Job
from offsite.config.text import nearest
from offsite.shared.errors import UsageError
from offsite.shared.logs.failure_patterns import KNOWN_FAILURES, SECONDARY_FAILURES
from offsite.shared.records.endings import ENDINGS, ending_of

# After these the attempt's keeper lives on, or the scheduler has the next job waiting.
_SEEN_ON_THE_HOST = (
    *("exception", "exited", "out_of_memory", "preparation_killed", "vanished"),
    *("build_failed", "activation_failed", "no_image", "container_failed"),
)
CAUSES = sorted(
    {known.code for known in (*KNOWN_FAILURES, *SECONDARY_FAILURES)}
    | {reason for reason, ending in ENDINGS.items() if ending.retried_by}
    | set(_SEEN_ON_THE_HOST)
)
_WHY_NOT = {
    "no_checkpoint": "It would start over and overwrite the work.",
    "skipped_file": "The file would still be missing.",
}


def check_retry_on(job: Job) -> tuple[Job, list[str]]:
    """The job with each word in its one spelling, and the notices."""
    words = list(dict.fromkeys(map(_checked, job.retry_on)))
    notices = list(filter(None, map(_limit_of, words)))
    if job.attempts == 1:
        notices = ["`retry_on` has no effect with one attempt. Allow more with --attempts."]
    return msgspec.structs.replace(job, retry_on=words), notices


def _limit_of(word: str) -> str | None:
    """For the ends after which the host cannot go on by itself, whether or not `retry_on` names them."""
    retriers = ending_of(word).retried_by
    if not retriers or "host" in retriers:
        return None
    where = " in a job of its own on a cluster, and elsewhere" if "scheduler" in retriers else ""
    return (
        f"`{word}` in `retry_on` changes nothing. With --attempts, another attempt follows it{where} "
        "only while `offsite run` follows the run."
    )


def _checked(given: str) -> str:
    word = given.strip().lower()
    if re.fullmatch(r"[-+]?[0-9]{1,9}", word):
        if 0 < int(word) < 256:
            return str(int(word))
        why = "Status 0 is a success." if int(word) == 0 else "A job that dies of signal N has the status 128 + N."
        raise UsageError(f"`retry_on` cannot take the exit status {word}.", why, "Give one from 1 to 255.")
    if word in CAUSES:
        return word
    if word in ENDINGS or word in _WHY_NOT:
        why = "A stop is final." if ending_of(word).state == "stopped" else "offsite cannot go on from it by itself."
        hint = "Take it out of `retry_on`. `offsite resume` carries such a run on."
        raise UsageError(f"No further attempt can follow `{word}`.", _WHY_NOT.get(word, why), hint)
    near = nearest(word, CAUSES)
    hint = f"Did you mean `{near}`?" if near else "Give exit statuses from 1 to 255, or some of these causes."
    raise UsageError(f"`retry_on` cannot take `{given[:80]}`.", f"It takes: {', '.join(CAUSES)}.", hint)
