"""The one check of a job's keys against what its back end declares. Each key takes effect, is named, or is refused."""

from collections.abc import Iterator

from msgspec.structs import asdict

from offsite.config.backends import FEATURES, Backend
from offsite.config.files import backends_for
from offsite.config.keys import Job, Target
from offsite.operations.runs.workspace import bucket_of
from offsite.shared.errors import UsageError
from offsite.shared.schema import CONTAINER_TOOL_KEYS


def refuse_unsupported(job: Job, target: Target, backend: Backend) -> None:
    given = _given(job, target)
    for name, feature in FEATURES.items():
        for key in feature.refused:
            if key in given and name not in backend.supports:
                fact = f"--{key} does not work on {target.name}, {feature.lack}."
                raise UsageError(fact, "", feature.hint, "unsupported")
    if job.dockerfile and backend.runs_images:
        hint = "Push the image to a registry and name it with --image, or add packages with `requirements`."
        fact = f"`dockerfile` does not work on {target.name}, which builds no images."
        raise UsageError(fact, "", hint + " -o dockerfile= leaves it out.", "unsupported")
    if "://" in (target.archive or "") and "bucket_archive" not in backend.supports and not bucket_of(target):
        fact = f"`archive` on {target.name} must be a folder, or s3://BUCKET/FOLDER."
        hint = "Name a folder on the target, or turn it off with -o archive="
        raise UsageError(fact, str(target.archive), hint, "unsupported")


def keys_without_effect(job: Job, target: Target, backend: Backend) -> Iterator[str]:
    """A job is shared between targets, so most of these are no mistake."""
    lacking = {name: feature for name, feature in FEATURES.items() if name not in backend.supports}
    why = {key: feature.lack for feature in lacking.values() for key in feature.keys}
    if backend.runs_images:
        why |= dict.fromkeys(CONTAINER_TOOL_KEYS, "which starts the image with no container tool of offsite's")
    for other in backends_for(target.backend_keys):
        reasons = (lacking[name].lack for name in other.supports & lacking.keys() if name in ("machines", "scheduler"))
        reason = next(reasons, f"which is of kind {backend.kind}")
        why.update({key: reason for key in other.keys if key not in backend.keys})
    if not bucket_of(target):
        why["s3_endpoint"] = "whose `archive` does not begin with s3://"
    given = _given(job, target)
    for reason in dict.fromkeys(why.values()):
        if keys := [f"`{key}`" for key in why if key in given and why[key] == reason]:
            fact = f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect on {target.name}, {reason}."
            has_queues = "`queue`" in keys and "scheduler" in backend.supports
            yield fact + (" Name the cluster's queue with `partition`." if has_queues else "")


def _given(job: Job, target: Target) -> set[str]:
    """The keys whose values are not their defaults."""
    defaults = asdict(Job())
    for backend in backends_for(target.backend_keys):
        defaults |= asdict(backend.target(name="", kind=""))
    keys = asdict(job) | asdict(target) | target.backend_keys
    return {key for key, value in keys.items() if value != defaults[key]}
