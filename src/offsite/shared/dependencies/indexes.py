"""Where an installer will look for packages, and whether it will get an answer."""

import contextlib
import os
import re
from typing import Dict, List, Optional, Sequence, Tuple

from offsite.shared.schema import Table

from .toml import parse

INDEX_OPTIONS = ("-i", "--index-url", "--default-index")
EXTRA_OPTIONS = ("--extra-index-url", "--index")
PROBE_SECONDS = 5


def split_options(options: Sequence[str], names: Sequence[str]) -> Tuple[List[str], List[str]]:
    """The values of the named options, and the other words."""
    values: List[str] = []
    others: List[str] = []
    words = iter(options)
    for word in words:
        name, joined, value = word.partition("=")
        if name in names:
            values.append(value if joined else next(words, ""))
        else:
            others.append(word)
    return values, others


def host_settings(env: Dict[str, str]) -> Dict[str, str]:
    """The host's mirror, as variables: uv reads none of pip's settings, and a container none of the host's."""
    import configparser  # a launch on the client needs neither this nor `probe`'s modules

    home = os.path.expanduser("~")
    config = env.get("XDG_CONFIG_HOME") or home + "/.config"
    parser = configparser.RawConfigParser(strict=False)
    folders = ("/etc/xdg/pip", "/etc", home + "/.pip", config + "/pip")
    with contextlib.suppress(configparser.Error, UnicodeError):
        parser.read([*(folder + "/pip.conf" for folder in folders), env.get("PIP_CONFIG_FILE", "")])
    sections = filter(parser.has_section, ("global", "install"))
    found = {key.replace("_", "-"): value for name in sections for key, value in parser.items(name)}
    index = env.get("PIP_INDEX_URL") or found.get("index-url")
    uv_index = env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL") or _uv_index(config)
    settings = {"PIP_INDEX_URL": index or uv_index, "UV_INDEX_URL": None if uv_index else index}
    trusted = env.get("PIP_TRUSTED_HOST") or found.get("trusted-host")
    settings.update(PIP_TRUSTED_HOST=trusted, UV_INSECURE_HOST=env.get("UV_INSECURE_HOST") or trusted)
    links = env.get("PIP_FIND_LINKS") or found.get("find-links")
    if links and (env.get("PIP_NO_INDEX") or found.get("no-index", "")).lower() in ("1", "true", "yes", "on"):
        settings.update(PIP_NO_INDEX="1", PIP_FIND_LINKS=links, UV_FIND_LINKS=",".join(links.split()))
    return {name: value for name, value in settings.items() if value}


def _uv_index(config: str) -> Optional[str]:
    for path in (config + "/uv/uv.toml", "/etc/uv/uv.toml"):
        with contextlib.suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
            return next((index["url"] for index in uv_indexes(parse(file.read())) if index.get("default")), None)
    return None


def uv_indexes(settings: Table) -> List[Table]:
    """Those in a uv.toml, or in the [tool.uv] of a pyproject.toml."""
    found = [index for index in settings.get("index", []) if isinstance(index, dict) and "url" in index]
    found += [{"url": url} for key in ("extra-index-url", "find-links") for url in settings.get(key, [])]
    return found + ([{"url": settings["index-url"], "default": True}] if "index-url" in settings else [])


def plain(address: str) -> str:
    """As a lock has it, for comparing."""
    return re.sub(r"^file://|(?<=://)[^/@]*@", "", address).rstrip("/")


def probe(address: str, env: Dict[str, str]) -> Optional[str]:
    import socket
    from urllib.parse import urlsplit

    parts = urlsplit(address)
    if parts.scheme not in ("http", "https") or "$" in address:
        return None
    lower = {name.lower(): value for name, value in env.items()}
    if lower.get(parts.scheme + "_proxy") or lower.get("all_proxy") or lower.get("pip_proxy"):
        return None  # only the installer can tell what a proxy lets through
    try:
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        socket.create_connection((parts.hostname, port), PROBE_SECONDS).close()
    except (OSError, ValueError) as error:
        return f"{parts.hostname}: {error}"
    return None
