"""Google Cloud: GPU VMs and TPUs, through plain REST with gcloud's token."""

from offsite.config.backends import Backend
from offsite.config.keys import Names, Size, Target, TimeLimit


class GoogleTarget(Target, kw_only=True):
    gcp_project: str | None = None
    zones: Names = []
    labels: dict[str, str] = {}
    service_account: str | None = None
    scopes: Names = []
    network: str | None = None
    subnetwork: str | None = None
    iap: bool = False
    queued: bool = False
    lifetime: TimeLimit | None = None
    max_cost: float | None = None
    prices: dict[str, float] = {}


class GceTarget(GoogleTarget, kw_only=True):
    machine_type: str | None = None
    boot_image: str | None = None
    disk: Size | None = None
    disk_type: str | None = None


class TpuTarget(GoogleTarget, kw_only=True):
    runtime: str | None = None


_DESCRIPTIONS = {
    "gcp_project": "The Google Cloud project. Default: gcloud's.",
    "zones": "The zones to try, in order. Default: gcloud's zone.",
    "labels": "Labels for the machine.",
    "service_account": "The service account that the machine runs as. Default: the project's default one.",
    "scopes": "The machine's access scopes. Default: `cloud-platform`.",
    "network": "The VPC network that the machine joins. Default: `default`.",
    "subnetwork": "The machine's subnetwork, by name or as `projects/P/regions/R/subnetworks/NAME`.",
    "iap": "Connect through Identity-Aware Proxy.",
    "queued": "Ask for the TPU as a queued resource, or let a Flex-start VM wait longer.",
    "lifetime": "The machine is ended after this long. Default: `time` for every attempt, plus 30 minutes.",
    "max_cost": "A launch is refused if its estimated cost could exceed this many US dollars.",
    "prices": "Your own US dollar prices: a machine type's hour, a TPU chip's hour, or a GiB-month of `disk`.",
}
GCE = Backend(
    "gce",
    supports=frozenset({"machines", "gpu_claims", "tmux", "bucket_archive"}),
    target=GceTarget,
    descriptions={
        **_DESCRIPTIONS,
        "machine_type": "The machine type. Default: one that fits the GPUs.",
        "boot_image": "The machine's image, as `PROJECT/FAMILY`. Default: one that fits the GPUs.",
        "disk": "The size of a VM's boot disk. Default: `200GB`.",
        "disk_type": "The type of a VM's boot disk. Default: one that fits the machine type.",
    },
    pinned=("gcp_project", "service_account", "scopes"),
    account_key="gcp_project",
    takes_hosts=False,
    provider="offsite.backends.google.gce:GceProvider",
    machine_class="offsite.backends.google.agent.guest:GoogleMachine",
)
TPU = GCE._replace(
    kind="tpu",
    supports=frozenset({"machines", "tpus", "tmux", "several_nodes", "bucket_archive"}),
    target=TpuTarget,
    descriptions={**_DESCRIPTIONS, "runtime": "The TPU runtime version."},
    provider="offsite.backends.google.tpu:TpuProvider",
)
