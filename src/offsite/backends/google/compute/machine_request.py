"""What to ask Google for, and what it may cost. Made and checked without a login."""

import re
import secrets

import msgspec
from msgspec import Struct

from offsite.backends.google import GoogleTarget
from offsite.backends.google.gcloud import Login
from offsite.config.keys import Job
from offsite.shared.errors import UsageError
from offsite.shared.schema import Table
from offsite.shared.stores import package_of

from . import catalog
from .machine import ID_LABEL, OWNER_LABEL, SETTINGS_KEY, MachineSettings, region

SETUP_ALLOWANCE = 30 * 60  # added to `time`, for booting, building and uploading
DAY = 24 * 3600
SCOPE_PREFIX = "https://www.googleapis.com/auth/"
NAME = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")
NETWORK_NAME = r"[a-z]([-a-z0-9]*[a-z0-9])?"
PATHS = {"network": "projects/{}/global/networks/{}", "subnetwork": "projects/{}/regions/{}/subnetworks/{}"}

Shape = catalog.VmShape | catalog.TpuShape


class MachineRequest(Struct):
    name: str
    target: GoogleTarget
    settings: MachineSettings
    lines: list[str]  # the machine, in words
    shape: Shape

    @property
    def scopes(self) -> list[str]:
        return [scope if "://" in scope else SCOPE_PREFIX + scope for scope in self.target.scopes or ["cloud-platform"]]

    def labels(self, owner: str) -> dict[str, str]:
        return {**self.target.labels, "offsite": "true", ID_LABEL: self.settings.id, OWNER_LABEL: owner}

    def metadata(self, key_line: str) -> dict[str, str]:
        return {
            "ssh-keys": key_line,
            "block-project-ssh-keys": "TRUE",
            "enable-guest-attributes": "TRUE",
            SETTINGS_KEY: msgspec.json.encode(self.settings).decode(),
        }


def make_request(
    job: Job, target: GoogleTarget, login: Login, shape: Shape, settings: MachineSettings, lines: list[str]
) -> MachineRequest:
    """Adds what VMs and TPUs have in common to `settings` and `lines`."""
    for key, value in target.labels.items():
        if not (re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key) and re.fullmatch(r"[a-z0-9_-]{0,63}", value)):
            hint = "Use up to 63 lower-case letters, digits, _ and -; a key starts with a letter."
            raise UsageError("Google Cloud would refuse a label.", f"{key} = {value!r}", hint)
    for key, form in PATHS.items():
        name = getattr(target, key)
        if name and not re.fullmatch(f"{NETWORK_NAME}|{form.replace('{}', '[-a-z0-9.:]+')}", name):
            path = form.format("PROJECT", *["REGION"] * (key == "subnetwork"), "NAME")
            raise UsageError(f"{name!r} does not name a {key}.", "", f"Write its name, or {path}.")
    identity, archive = secrets.token_hex(4), bucket_url(target)
    settings = msgspec.structs.replace(
        settings, id=identity, target=target.name, spot=job.spot, keep=job.keep, archive=archive, root=target.root
    )
    project = target.gcp_project or login.setting("core", "project") or "not chosen"
    lines.append(f"project: {project}; zones: {', '.join(login.zones(target)) or 'not chosen'}")
    if target.network or target.subnetwork:
        lines.append("; ".join(f"{key}: {name}" for key in ("network", "subnetwork") if (name := getattr(target, key))))
    ending = "is deleted" if settings.at_deadline == "delete" else "stops"
    if package_of(target.archive) and not job.keep:
        ending += "; it is deleted as soon as the archive has its runs"
    lines.append(f"lifetime: at most {hours(settings.lifetime)}, then it {ending}")
    if not archive and not settings.can_stop:
        lines.append("warning: there is no bucket, so results that are not pulled by then are lost")
    price_key = shape.generation if isinstance(shape, catalog.TpuShape) else shape.machine_type
    lines.append(_price_line(settings, target, price_key))
    name = job.vm or machine_name(job.name or "", identity)
    return MachineRequest(name, target, settings, lines, shape)


def network_paths(target: GoogleTarget, project: str, zone: str) -> Table:
    """A subnetwork's name is looked for in the zone's region, and in the project of a shared network."""
    network, subnetwork = target.network, target.subnetwork
    if not subnetwork:
        network = network or "default"
    if network and "/" not in network:
        owner = subnetwork.split("/")[1] if subnetwork and "/" in subnetwork else project
        network = PATHS["network"].format(owner, network)
    if subnetwork and "/" not in subnetwork:
        subnetwork = PATHS["subnetwork"].format(network.split("/")[1] if network else project, region(zone), subnetwork)
    return {key: path for key, path in (("network", network), ("subnetwork", subnetwork)) if path}


def bucket_url(target: GoogleTarget) -> str | None:
    """Google's own. Any other store is the business of each run's keeper, as on any host."""
    if package_of(target.archive):
        return None
    if target.archive and not re.fullmatch(r"gs://[a-z0-9][-\w.]{1,220}[a-z0-9](/.*)?", target.archive):
        hint = "Write gs://BUCKET/FOLDER or s3://BUCKET/FOLDER."
        raise UsageError("A cloud target's archive is a bucket.", f"archive = {target.archive!r}", hint)
    return target.archive.rstrip("/") if target.archive else None


def machine_name(run: str, identity: str) -> str:
    words = re.sub(r"[^a-z0-9]+", "-", run.partition("/")[0].lower())[:40].strip("-")
    return f"{words if words[:1].isalpha() else 'offsite'}-{identity}"


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        hint = "Use up to 63 lower-case letters, digits and hyphens, starting with a letter."
        raise UsageError(f"{name!r} cannot name a cloud machine.", "", hint)


def _price_line(settings: MachineSettings, target: GoogleTarget, price_key: str) -> str:
    most = settings.cost(settings.lifetime)
    cure = f'prices = {{ "{price_key}" = DOLLARS_AN_HOUR }}'
    if most is None:
        if target.max_cost is not None:
            fact = f"`max_cost` cannot be checked: the price of {settings.shape} is not known."
            raise UsageError(fact, "", f"Add {cure} to the target.", "max_cost")
        return f"price: not known; set {cure}"
    own = price_key in target.prices or settings.shape in target.prices
    source = "your `prices`" if own else f"on-demand list prices of {catalog.PRICES_DATE}"
    line = f"${settings.hourly:.2f} an hour, at most ${most:.2f} in {hours(settings.lifetime)} ({source})"
    if target.max_cost is not None and most > target.max_cost:
        hint = "Shorten --time or `lifetime`, choose a smaller machine, or raise `max_cost`."
        raise UsageError(f"This could cost more than max_cost = {target.max_cost:g}.", line, hint, "max_cost")
    return f"price: {line}"


def lifetime_of(job: Job, target: GoogleTarget, runs: int) -> float:
    if target.lifetime:
        return target.lifetime
    if not job.time:
        hint = "Give --time, or set `lifetime` for the target."
        raise UsageError("A cloud machine needs a time limit.", "Without one it could bill for ever.", hint, "no_limit")
    # How many trials fit side by side is known only on the machine, so count them one after another.
    return job.time * job.attempts * runs + SETUP_ALLOWANCE if runs else job.time


def hours(seconds: float) -> str:
    return f"{seconds / 3600:.3g}h"
