"""Finds the user's AWS credentials, region and server, as AWS's own tools do. botocore does the finding."""

import os
import re
from pathlib import Path

from offsite.shared.errors import UsageError
from offsite.shared.stores.base import Access, StoreLogin

from .agent.rest import Refusal
from .agent.store import S3Store

URL = re.compile(r"s3://[a-zA-Z0-9][-\w.]{1,253}[a-zA-Z0-9](/(?!\.\.?(/|$))[^/\x00-\x1f]+)*", re.ASCII)
SERVER = re.compile(r"https?://([-\w.]+|\[[\da-fA-F:]+\])(:(?P<port>\d{1,5}))?(/[-\w./]*)?", re.ASCII)
HOW = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or choose a profile with AWS_PROFILE."


class Login(StoreLogin):
    def __init__(self, url: str, endpoint: str | None, timeout: float) -> None:
        self._url, self._endpoint = url, endpoint
        if not URL.fullmatch(url):
            raise UsageError("`archive` does not name an S3 bucket.", url, "Write s3://BUCKET/FOLDER.", "no_bucket")
        self._connect(os.environ.get("AWS_REGION"))
        try:
            S3Store(self.access(), timeout).list(".offsite/checks/")
        except Refusal as error:
            if not error.region or error.region == self._settings["region"]:
                raise
            self._connect(error.region)

    def access(self) -> Access:
        try:
            keys = self._credentials.get_frozen_credentials()
        except Exception as error:
            raise self._unusable(error) from None
        named = {"id": keys.access_key, "secret": keys.secret_key, "token": keys.token}
        named = {name: value.strip() for name, value in named.items() if value}
        if not all(value.isascii() and value.isprintable() for value in named.values()):
            raise UsageError("The AWS credentials hold a character that no key has.", "", HOW, "bucket_keys")
        expiry = getattr(self._credentials, "_expiry_time", None)  # botocore has no public name for it
        return {
            "url": self._url,
            "settings": self._settings,
            "keys": named,
            "expires": expiry.timestamp() if expiry else None,
            "origin": f"{self._settings['endpoint']}, with the credentials of {self._source}",
        }

    def _connect(self, region: str | None) -> None:
        import botocore.config
        import botocore.session

        _check_server(self._endpoint, "`s3_endpoint`")
        try:
            session = botocore.session.Session()
            # A cloud machine's own role would be sent to other hosts unasked, and asking for it stalls any laptop.
            session.get_component("credential_provider").remove("iam-role")
            self._credentials = session.get_credentials()
            if self._credentials:
                config = botocore.config.Config(defaults_mode="legacy")  # `auto` asks the machine for its region
                meta = session.create_client("s3", region, endpoint_url=self._endpoint, config=config).meta
                bundle = session.get_config_variable("ca_bundle")
                certificates = (
                    {"certificates": Path(bundle).expanduser().read_text("ascii", "ignore")} if bundle else {}
                )
        except Exception as error:
            raise self._unusable(error) from None
        if not self._credentials:
            raise UsageError(f"There are no AWS credentials here for {self._url}.", "", HOW, "bucket_keys")
        _check_server(meta.endpoint_url, "AWS_ENDPOINT_URL, or the profile's `endpoint_url`,")
        region = "us-east-1" if meta.region_name in (None, "aws-global") else meta.region_name
        self._settings = {"endpoint": meta.endpoint_url.rstrip("/"), "region": region, **certificates}
        is_variables = self._credentials.method == "env"
        self._source = "your variables" if is_variables else f"the profile {session.profile or 'default'}"

    def _unusable(self, error: Exception) -> UsageError:
        hint = f"{HOW} For an SSO profile, run `aws sso login`."
        return UsageError(f"The AWS credentials for {self._url} cannot be had.", str(error), hint, "bucket_keys")


def _check_server(endpoint: str | None, name: str) -> None:
    form = SERVER.fullmatch(endpoint or "")
    if endpoint and not (form and int(form["port"] or 0) < 2**16):
        hint = "Write https://HOST or http://HOST:PORT, with no user name or password."
        raise UsageError(f"{name} is not the address of a server.", endpoint.rpartition("@")[2], hint, "no_bucket")
