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
    "zones": "Zones to try in order.",
    "labels": "Labels for the machine.",
    "service_account": "The service account of the machine.",
    "scopes": "Access scopes of the machine.",
    "network": "The VPC network of the machine. Default: default.",
    "subnetwork": "Its subnetwork, by name or as projects/P/regions/R/subnetworks/NAME.",
    "iap": "Connect through Identity-Aware Proxy.",
    "queued": "Ask for the TPU as a queued resource, or let a Flex-start VM wait longer.",
    "lifetime": "The longest time for the whole machine.",
    "max_cost": "The most that a launch may cost, in US dollars.",
    "prices": "Your own prices, in US dollars an hour.",
}
GCE = Backend(
    "gce",
    supports=frozenset({"machines", "gpu_claims", "tmux", "bucket_archive"}),
    target=GceTarget,
    descriptions={
        **_DESCRIPTIONS,
        "machine_type": "The machine type. Default: one that fits the GPUs.",
        "boot_image": "The boot image or image family.",
        "disk": "The size of the boot disk, such as 200GB.",
        "disk_type": "The type of the boot disk.",
    },
    pinned=("gcp_project", "service_account", "scopes"),
    account_key="gcp_project",
    takes_hosts=False,
    provider="offsite.backends.google.gce:GceProvider",
    machine_class="offsite.backends.google.agent.guest:GoogleMachine",
)
TPU = GCE._replace(
    kind="tpu",
    supports=frozenset({"machines", "tmux", "several_nodes", "bucket_archive"}),
    target=TpuTarget,
    descriptions={**_DESCRIPTIONS, "runtime": "The TPU runtime version."},
    provider="offsite.backends.google.tpu:TpuProvider",
)
