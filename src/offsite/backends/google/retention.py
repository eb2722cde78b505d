"""What a bucket keeps, and bills, of the files that a run has replaced."""

from offsite.shared.errors import OffsiteError

from .agent.bucket import Bucket
from .agent.rest import ApiError
from .compute.machine_request import DAY


def retention_warnings(bucket: Bucket) -> list[OffsiteError]:
    try:
        settings = bucket.settings()
    except ApiError:
        return []  # the role for objects does not include reading these
    root, kept = "/".join(bucket.url.split("/")[:3]), {}
    if seconds := int(settings.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)):
        kept["--clear-soft-delete"] = f"for {seconds / DAY:g} days"
    if settings.get("versioning", {}).get("enabled"):
        kept["--no-versioning"] = "as an old version"
    return [
        OffsiteError(
            f"{root} keeps every checkpoint that a run replaces {how}, and bills for it.",
            hint=f"Give offsite a bucket of its own, and run `gcloud storage buckets update gs://BUCKET {flag}` on it.",
        )
        for flag, how in kept.items()
    ]
