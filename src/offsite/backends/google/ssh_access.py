"""How ssh reaches a machine: a key made for it alone, and the host keys that it has published through Google."""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import quote

from offsite.shared import files
from offsite.shared.errors import OffsiteError, UsageError

from . import gcloud
from .agent.rate_limit import RateLimit
from .agent.rest import ApiError, Rest
from .ledger import Entry
from .machine import LOGIN, Fleet, Identity, Machine, region

HOST_KEY = re.compile(r"[\w@.-]+ [A-Za-z0-9+/]+={0,2}")
WRONG_HOST_KEY = ("host_key_changed", "host_key_unknown")  # the codes of ssh's two refusals
TUNNEL_SECONDS = 15  # added to `timeout` behind IAP, where each login starts gcloud
LOGIN_KEY_SECONDS = 3600  # an OS Login key outlasts its machine by this much


def key_line(entry: Entry) -> str:
    """For the machine's `ssh-keys`. The key is made on first use."""
    key = entry.folder / "key"
    if not key.with_suffix(".pub").exists():
        key.unlink(missing_ok=True)
        words = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", LOGIN, "-f", str(key)]
        try:
            subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
        except FileNotFoundError:
            raise UsageError("ssh-keygen is not installed.", "", "Install the OpenSSH client.", "no_ssh") from None
        except subprocess.CalledProcessError as error:
            raise OffsiteError("No SSH key could be made.", error.stderr, f"Check {entry.folder}.") from None
    return f"{LOGIN}:{key.with_suffix('.pub').read_text().strip()}"


def query_limit(machine_id: str) -> RateLimit:
    """For `Client.shared`, which keeps one for each machine."""
    return RateLimit()


def introduce(limit: RateLimit, rest: Rest, fleet: Fleet, machine: Machine, entry: Entry) -> bool:
    """Exchanges keys with a running machine, once. False until it has published its own."""
    if entry.login and entry.login_expires > time.time():
        return True
    if not limit.is_due():
        return False
    identities = _published(fleet, machine)
    if not identities:
        limit.count()
        return False
    _pin(entry, identities)
    entry.login_expires = time.time() + machine.terms.lifetime + LOGIN_KEY_SECONDS
    if fleet.uses_os_login(machine):
        entry.login = _os_login(rest, machine, key_line(entry).partition(":")[2], entry.login_expires)
    else:
        fleet.authorize(machine, key_line(entry))
        entry.login = LOGIN
    entry.instances = [identity.instance for identity in identities]
    entry.save()
    return True


def renew_host_keys(limit: RateLimit, fleet: Fleet, machine: Machine, entry: Entry) -> None:
    """A first boot makes its keys twice, and a repair may make them again. Waits until Google may be asked."""
    while not limit.is_due():
        time.sleep(0.1)
    limit.count()
    if identities := _published(fleet, machine):
        _pin(entry, identities)


def _published(fleet: Fleet, machine: Machine) -> list[Identity]:
    try:
        return fleet.identities(machine)
    except ApiError as error:
        hint = "offsite never trusts an unknown host. Ask an administrator to allow guest attributes in this project."
        raise OffsiteError(
            f"The host keys of {machine.name} cannot be read.", error.evidence, hint, "host_key_unknown"
        ) from None


def _pin(entry: Entry, identities: list[Identity]) -> None:
    lines = []
    for worker, identity in enumerate(identities):
        if not all(map(HOST_KEY.fullmatch, identity.host_keys)) or not re.fullmatch(r"[a-z0-9-]*", identity.instance):
            raise OffsiteError(
                f"{entry.name} published a malformed host key.", repr(identity)[:200], "Delete the machine."
            )
        lines += [f"{_alias(entry, worker)} {key}\n" for key in identity.host_keys]
    files.replace_bytes(str(entry.folder / "known_hosts"), "".join(lines).encode())


def uses_tunnel(entry: Entry, worker: int, iap: bool) -> bool:
    return iap or not entry.workers[worker].external_ip


def ssh_words(entry: Entry, worker: int, iap: bool) -> tuple[str, ...]:
    addresses = entry.workers[worker]
    options = [
        f"User={entry.login}",
        f"IdentityFile={_path(entry.folder / 'key')}",
        "IdentitiesOnly=yes",
        f"HostKeyAlias={_alias(entry, worker)}",
        f"UserKnownHostsFile={_path(entry.folder / 'known_hosts')}",
        "StrictHostKeyChecking=yes",
        "UpdateHostKeys=no",
        "CheckHostIP=no",
        "ForwardAgent=no",
    ]
    if uses_tunnel(entry, worker, iap):
        tunnel = [gcloud.program(), "compute", "start-iap-tunnel", entry.instances[worker], "22", "--listen-on-stdin"]
        tunnel += [f"--project={entry.project}", f"--zone={entry.zone}", "--verbosity=warning"]
        line = subprocess.list2cmdline(tunnel) if sys.platform == "win32" else shlex.join(tunnel)
        options.append(f"ProxyCommand={line.replace('%', '%%')}")
    return (*(f"-o{option}" for option in options), "--", addresses.external_ip or addresses.internal_ip)


def _os_login(rest: Rest, machine: Machine, key: str, expires: float) -> str:
    account = gcloud.caller()
    if account.startswith("principal://"):
        fact = "This project uses OS Login, where a federated account needs a signed certificate."
        hint = "offsite cannot get one. Act as a service account, with CLOUDSDK_AUTH_IMPERSONATE_SERVICE_ACCOUNT=EMAIL."
        raise OffsiteError(fact, account, hint, "login_needed")
    if not account:
        raise OffsiteError("This project uses OS Login, and gcloud has no account.", "", "Run `gcloud auth login`.")
    url = f"{gcloud.endpoint('oslogin')}v1/users/{quote(account, safe='@')}:importSshPublicKey"
    body = {"key": key, "expirationTimeUsec": str(int(expires * 1e6))}
    profile = rest.call("POST", url, body, projectId=machine.project, regions=region(machine.zone))["loginProfile"]
    accounts = sorted(profile.get("posixAccounts", []), key=lambda each: not each.get("primary"))
    if not accounts:
        raise OffsiteError(
            f"OS Login has no user name for {account}.", "", "Ask for the role roles/compute.osAdminLogin."
        )
    return str(accounts[0]["username"])


def _alias(entry: Entry, worker: int) -> str:
    return f"offsite-{entry.terms.id}-{worker}"


def _path(path: Path) -> str:
    """ssh splits an option's value at spaces, and expands % in it."""
    return '"{}"'.format(str(path).replace(os.sep, "/").replace("%", "%%"))
