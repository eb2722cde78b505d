"""The network that a machine joins."""

import re

from offsite.backends.google import GoogleTarget
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.schema import Table

from .machine import ZoneRefused, region

NAME = r"[a-z]([-a-z0-9]*[a-z0-9])?"
FORMS = {"network": "projects/{}/global/networks/{}", "subnetwork": "projects/{}/regions/{}/subnetworks/{}"}


def check_network(target: GoogleTarget) -> None:
    for key, form in FORMS.items():
        value = getattr(target, key)
        if value and not re.fullmatch(f"{NAME}|{form.replace('{}', '[-a-z0-9.:]+')}", value):
            path = form.format("PROJECT", *["REGION"] * (key == "subnetwork"), "NAME")
            raise UsageError(f"{value!r} does not name a {key}.", "", f"Write its name, or {path}.")


def network_paths(target: GoogleTarget, project: str, zone: str) -> Table:
    """A subnetwork's name is looked for in the zone's region, and in the project of a shared network."""
    network, subnetwork = target.network, target.subnetwork
    if not subnetwork:
        network = network or "default"
    if network and "/" not in network:
        owner = subnetwork.split("/")[1] if subnetwork and "/" in subnetwork else project
        network = FORMS["network"].format(owner, network)
    if subnetwork and "/" not in subnetwork:
        subnetwork = FORMS["subnetwork"].format(network.split("/")[1] if network else project, region(zone), subnetwork)
    return {key: path for key, path in (("network", network), ("subnetwork", subnetwork)) if path}


def network_failure(zone: str, message: str) -> OffsiteError | None:
    """If Google's message says that the network is wrong."""
    if not re.search(r"(?i)not found|cannot be found|does not exist|invalid value|should be specified", message):
        return None
    hint = "Set `network` and `subnetwork`; `gcloud compute networks subnets list-usable` shows them."
    if re.search(r"(?i)\bsubnetworks?\b", message):
        return ZoneRefused(f"The target has no usable subnetwork in {region(zone)}.", message, hint, "not_offered")
    if re.search(r"(?i)\bnetworks?\b", message):
        return OffsiteError("The project has no such network.", message, hint, "no_network")
    return None
