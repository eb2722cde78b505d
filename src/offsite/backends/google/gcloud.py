"""What offsite takes from gcloud: its settings, which are only read, and a token."""

import configparser
import os
import shutil
import subprocess
import sys
from pathlib import Path

from offsite.shared.errors import OffsiteError

ENDPOINTS = {
    "compute": "https://compute.googleapis.com/compute/v1/",
    "tpu": "https://tpu.googleapis.com/",
    "oslogin": "https://oslogin.googleapis.com/",
    "storage": "https://storage.googleapis.com/storage/v1/",
}
ANSWER_SECONDS = 60


def setting(section: str, key: str) -> str:
    """Read from gcloud's variables and files, because starting gcloud takes a second."""
    return os.environ.get(f"CLOUDSDK_{section}_{key}".upper()) or _configuration().get(section, key, fallback="")


def caller() -> str:
    """Whose the token is. In a chain of impersonated accounts, that is the last."""
    return setting("auth", "impersonate_service_account").rpartition(",")[2].strip() or setting("core", "account")


def endpoint(api: str) -> str:
    return (setting("api_endpoint_overrides", api) or ENDPOINTS[api]).rstrip("/") + "/"


def program() -> str:
    path = shutil.which("gcloud")
    if not path:
        hint = "Install the Google Cloud CLI, then run `gcloud auth login`."
        raise OffsiteError("gcloud is not installed.", "There is no `gcloud` on PATH.", hint, "gcloud_missing")
    return path


def token() -> str:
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
