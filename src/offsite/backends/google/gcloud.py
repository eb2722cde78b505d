"""What offsite takes from gcloud: its settings, which are only read, and a token."""

import configparser
import copy
import functools
import getpass
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from offsite.shared.errors import OffsiteError, UsageError

from . import GoogleTarget
from .agent.bucket import Bucket
from .agent.notices import RateLimit
from .agent.rest import Rest, Token

ENDPOINTS = {
    "compute": "https://compute.googleapis.com/compute/v1/",
    "tpu": "https://tpu.googleapis.com/",
    "oslogin": "https://oslogin.googleapis.com/",
    "storage": "https://storage.googleapis.com/storage/v1/",
}
ANSWER_SECONDS = 60


class Login:
    """A client has one, since its providers come and go. The token and the settings are fetched at their first use."""

    def __init__(self) -> None:
        self.rest = Rest(Token(_token))
        self.queries: dict[str, RateLimit] = defaultdict(RateLimit)  # of guest attributes, by machine id
        self._configuration = functools.cache(_configuration)

    def within(self, patience: float) -> "Login":
        other = copy.copy(self)
        other.rest = Rest(self.rest.token, patience)
        return other

    def setting(self, section: str, key: str) -> str:
        """Read from gcloud's variables and files, because starting gcloud takes a second."""
        variable = os.environ.get(f"CLOUDSDK_{section}_{key}".upper())
        return variable or self._configuration().get(section, key, fallback="")

    def owner(self) -> str:
        """Tells one person's machines from a colleague's in the same project."""
        return re.sub(r"[^a-z0-9_-]", "_", (self.setting("core", "account") or getpass.getuser()).lower())[:63]

    def endpoint(self, api: str) -> str:
        return (self.setting("api_endpoint_overrides", api) or ENDPOINTS[api]).rstrip("/") + "/"

    def bucket(self, url: str) -> Bucket:
        return Bucket(self.rest, self.endpoint("storage"), url)

    def project(self, target: GoogleTarget) -> str:
        project = target.gcp_project or self.setting("core", "project")
        if not re.fullmatch(r"[a-z0-9][-a-z0-9.:]*", project):
            fact = f"{project!r} is not a Google Cloud project id." if project else "No Google Cloud project is chosen."
            hint = f"Set `gcp_project` for target {target.name!r}, or run `gcloud config set project ID`."
            raise UsageError(fact, "", hint)
        return project

    def zones(self, target: GoogleTarget, required: bool = False) -> list[str]:
        zones = target.zones or self.setting("compute", "zone").split()
        for zone in zones:
            if not re.fullmatch(r"[a-z]+-[a-z]+[0-9]+-[a-z0-9]+", zone):
                raise UsageError(f"{zone!r} is not a zone.", "", "Write it as in us-central1-a.")
        if required and not zones:
            hint = f"Set `zones` for target {target.name!r}, or run `gcloud config set compute/zone ZONE`."
            raise UsageError("No Google Cloud zone is chosen.", "", hint)
        return zones


def program() -> str:
    path = shutil.which("gcloud")
    if not path:
        hint = "Install the Google Cloud CLI, then run `gcloud auth login`."
        raise OffsiteError("gcloud is not installed.", "There is no `gcloud` on PATH.", hint, "gcloud_missing")
    return path


def _token() -> str:
    words = [program(), "auth", "print-access-token"]
    try:
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=ANSWER_SECONDS)
        if done.returncode == 0 and done.stdout.strip():
            return done.stdout.split()[-1]
        evidence = done.stderr
    except subprocess.TimeoutExpired:
        evidence = f"`gcloud auth print-access-token` gave no answer in {ANSWER_SECONDS} s."
    raise OffsiteError("You are not logged in to Google Cloud.", evidence, "Run `gcloud auth login`.", "logged_out")


def _configuration() -> configparser.ConfigParser:
    base = Path(os.environ.get("APPDATA", "")) if sys.platform == "win32" else Path.home() / ".config"
    folder = Path(os.environ.get("CLOUDSDK_CONFIG") or base / "gcloud")
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        active = folder / "active_config"
        name = os.environ.get("CLOUDSDK_ACTIVE_CONFIG_NAME") or (active.read_text().strip() if active.exists() else "")
        parser.read(folder / "configurations" / f"config_{name or 'default'}", encoding="utf-8")
    except (configparser.Error, UnicodeError) as error:
        raise OffsiteError("gcloud's settings cannot be read.", str(error), "Check `gcloud config list`.") from None
    return parser
