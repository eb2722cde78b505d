"""How ssh reaches a machine: a key made for it alone, and the host keys that it has published through Google."""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import quote

from offsite.channel.endpoint import Endpoint
from offsite.channel.transports.ssh import Ssh
from offsite.shared import files
from offsite.shared.errors import OffsiteError, UsageError

from . import GoogleTarget, gcloud
from .agent.rest import ApiError
from .compute.fleet import Fleet, WorkerIdentity
from .compute.machine import Machine, region
from .ledger import LedgerEntry

LOGIN = "offsite"
HOST_KEY = re.compile(r"[\w@.-]+ [A-Za-z0-9+/]+={0,2}")
WRONG_HOST_KEY = ("host_key_changed", "host_key_unknown")  # the codes of ssh's two refusals
TUNNEL_SECONDS = 15  # added to `timeout` behind IAP, where each login starts gcloud
LOGIN_KEY_SECONDS = 3600  # an OS Login key outlasts its machine by this much


def key_line(entry: LedgerEntry) -> str:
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


def exchange_keys(fleet: Fleet, machine: Machine, entry: LedgerEntry) -> bool:
    """Exchanges keys with a running machine, once. False until it has published its own."""
    if entry.login and entry.login_expires > time.time():
        return True
    limit = fleet.login.queries[machine.id]
    if not limit.is_due():
        return False
    identities = _published(fleet, machine)
    if not identities:
        limit.count()
        return False
    _pin(entry, identities)
    entry.login_expires = time.time() + machine.settings.lifetime + LOGIN_KEY_SECONDS
    line, authorized = key_line(entry), machine.metadata.get("ssh-keys", "")
    if fleet.uses_os_login(machine):
        entry.login = _os_login(fleet.login, machine, line.partition(":")[2], entry.login_expires)
    else:
        if line not in authorized:
            fleet.set_metadata(machine, "ssh-keys", f"{authorized}\n{line}".strip())
        entry.login = LOGIN
    entry.instances = [identity.instance for identity in identities]
    entry.save()
    return True


def renew_host_keys(fleet: Fleet, machine: Machine, entry: LedgerEntry) -> None:
    """A first boot makes its keys twice, and a repair may make them again. Waits until Google may be asked."""
    limit = fleet.login.queries[machine.id]
    while not limit.is_due():
        time.sleep(0.1)
    limit.count()
    if identities := _published(fleet, machine):
        _pin(entry, identities)


def _published(fleet: Fleet, machine: Machine) -> list[WorkerIdentity]:
    try:
        return fleet.identities(machine)
    except ApiError as error:
        hint = "offsite never trusts an unknown host. Ask an administrator to allow guest attributes in this project."
        fact = f"The host keys of {machine.name} cannot be read."
        raise OffsiteError(fact, error.evidence, hint, "host_key_unknown") from None


def _pin(entry: LedgerEntry, identities: list[WorkerIdentity]) -> None:
    lines = []
    for worker, identity in enumerate(identities):
        if not all(map(HOST_KEY.fullmatch, identity.host_keys)) or not re.fullmatch(r"[a-z0-9-]*", identity.instance):
            fact = f"{entry.name} published a malformed host key."
            raise OffsiteError(fact, repr(identity)[:200], "Delete the machine.")
        lines += [f"{_alias(entry, worker)} {key}\n" for key in identity.host_keys]
    files.replace_bytes(str(entry.folder / "known_hosts"), "".join(lines).encode())


def endpoint_of(entry: LedgerEntry, worker: int, target: GoogleTarget) -> Endpoint:
    addresses, timeout = entry.workers[worker], target.timeout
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
    if target.iap or not addresses["external_ip"]:
        timeout += TUNNEL_SECONDS
        tunnel = [gcloud.program(), "compute", "start-iap-tunnel", entry.instances[worker], "22", "--listen-on-stdin"]
        tunnel += [f"--project={entry.project}", f"--zone={entry.zone}", "--verbosity=warning"]
        line = subprocess.list2cmdline(tunnel) if sys.platform == "win32" else shlex.join(tunnel)
        options.append(f"ProxyCommand={line.replace('%', '%%')}")
    ssh = Ssh([*(f"-o{option}" for option in options), "--", addresses["external_ip"] or addresses["internal_ip"]])
    host, root = worker_name(entry.name, worker), entry.settings.root or target.root
    return Endpoint(target.name, target.kind, host, root, target.scratch, ssh, timeout)


def worker_name(machine: str, worker: int) -> str:
    return f"{machine}.{worker}" if worker else machine


def _os_login(login: gcloud.Login, machine: Machine, key: str, expires: float) -> str:
    # The token is that of the last in a chain of impersonated accounts.
    chain = login.setting("auth", "impersonate_service_account")
    account = chain.rpartition(",")[2].strip() or login.setting("core", "account")
    if account.startswith("principal://"):
        fact = "This project uses OS Login, where a federated account needs a signed certificate."
        hint = "offsite cannot get one. Act as a service account, with CLOUDSDK_AUTH_IMPERSONATE_SERVICE_ACCOUNT=EMAIL."
        raise OffsiteError(fact, account, hint, "login_needed")
    if not account:
        raise OffsiteError("This project uses OS Login, and gcloud has no account.", "", "Run `gcloud auth login`.")
    url = f"{login.endpoint('oslogin')}v1/users/{quote(account, safe='@')}:importSshPublicKey"
    body = {"key": key, "expirationTimeUsec": str(int(expires * 1e6))}
    reply = login.rest.call("POST", url, body, projectId=machine.project, regions=region(machine.zone))
    accounts = sorted(reply["loginProfile"].get("posixAccounts", []), key=lambda each: not each.get("primary"))
    if not accounts:
        hint = "Ask for the role roles/compute.osAdminLogin."
        raise OffsiteError(f"OS Login has no user name for {account}.", "", hint)
    return str(accounts[0]["username"])


def _alias(entry: LedgerEntry, worker: int) -> str:
    return f"offsite-{entry.settings.id}-{worker}"


def _path(path: Path) -> str:
    """ssh splits an option's value at spaces, and expands % in it."""
    return '"{}"'.format(str(path).replace(os.sep, "/").replace("%", "%%"))
