"""Fetches uv for a host that lacks it, and wheels for a host that reaches no package index, and sends them."""

import ast
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from packaging.markers import Marker
from uv import find_uv_bin

from offsite.channel import requests
from offsite.channel.connection import Channel
from offsite.channel.reporter import Reporter
from offsite.channel.transfer import RemoteReceiver, transfer
from offsite.config.folders import user_folder
from offsite.shared.dependencies.indexes import EXTRA_OPTIONS, INDEX_OPTIONS, plain, split_options
from offsite.shared.errors import UsageError
from offsite.shared.replies import Missing, Platform, WantedWheels
from offsite.shared.tree.entries import hash_inputs
from offsite.shared.tree.receiver import require_all
from offsite.shared.tree.source import source_of

# The host writes the request, so nothing in it may name a local file or make this machine run a package's code.
FROM_AN_INDEX = re.compile(
    r"[A-Za-z0-9][\w.-]*(?: *@ *https://\S+\.whl)?(?:[ \t\[(<>=!~;][\w \t\[\]()<>=!~;,.*+:'\"-]*)?"
)
OLD_MANYLINUX = {5: "manylinux1", 12: "manylinux2010", 17: "manylinux2014"}
UV_GLIBCS = (17, 28, *range(31, 41))  # those that --python-platform can name
WEB = ("http://", "https://")


def platform_tags(wanted: Platform) -> list[str]:
    machine = wanted["machine"]
    if wanted["macos"]:
        return ["macosx_{}_{}_{}".format(*[*wanted["macos"].split("."), "0"][:2], machine)]
    tags = [] if wanted["glibc"] else ["musllinux_1_2", "musllinux_1_1"]
    for minor in range(int(wanted["glibc"].split(".")[1]), 4, -1) if wanted["glibc"] else ():
        tags += [f"manylinux_2_{minor}", *filter(None, [OLD_MANYLINUX.get(minor)])]
    return [f"{tag}_{machine}" for tag in [*tags, "linux"]]


def _uv_platform(wanted: Platform) -> str:
    machine = wanted["machine"].replace("arm64", "aarch64")
    if not wanted["glibc"]:
        return f"{machine}-apple-darwin" if wanted["macos"] else f"{machine}-unknown-linux-musl"
    minor = int(wanted["glibc"].split(".")[1])
    return f"{machine}-manylinux_2_{max((each for each in UV_GLIBCS if each <= minor), default=17)}"


def _run(wanted: Platform, words: Sequence[str], **listings: Sequence[str]) -> str:
    """In a folder that holds only the `listings`, so that no project's settings apply."""
    with tempfile.TemporaryDirectory() as folder:
        for name, lines in listings.items():
            Path(folder, name).write_text("\n".join(lines), "utf-8")
        env = os.environ | {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1"}
        done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        evidence = "\n".join((done.stderr or done.stdout).splitlines()[-10:])
        hint = f"Each package needs a wheel for Python {wanted['python']} on the host."
        hint += " Build any other, and put it in the project."
        raise UsageError("The wheels for the host could not be fetched.", evidence, hint, "no_wheels")
    return done.stdout


def _index_options(options: list[str]) -> list[str]:
    kinds = {"--index-url": INDEX_OPTIONS, "--extra-index-url": EXTRA_OPTIONS, "--find-links": ("-f", "--find-links")}
    found = [(flag, value) for flag, names in kinds.items() for value in split_options(options, names)[0]]
    return [f"{flag}={value}" for flag, value in found if value.startswith(WEB)] + ["--pre"] * ("--pre" in options)


def _pips_indexes(wanted: Platform) -> list[str]:
    """Where pip looks on this machine, as options for uv, which reads none of its settings."""
    listed = _run(wanted, [sys.executable, "-m", "pip", "config", "list"])
    settings: dict[str, str] = {}
    for section in ("global", "download", ":env:"):
        found = re.findall(rf"(?m)^{section}\.([\w-]+)=(.*)", listed)
        settings |= {key: ast.literal_eval(value) for key, value in found}
    keys = ("index-url", "extra-index-url", "find-links", "trusted-host")
    options = [f"--{key}={value}" for key in keys for value in settings.get(key, "").split()]
    if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        return [option for option in options if "index-url=" not in option] + ["--no-index"]
    return options


def _require_plain(lines: Sequence[str]) -> None:
    if refused := [line for line in lines if not FROM_AN_INDEX.fullmatch(line)]:
        raise _not_from_an_index(refused[0])


def _not_from_an_index(evidence: str) -> UsageError:
    hint = "Put a wheel of it in the project, and name that file among the dependencies."
    return UsageError("Only wheels from an index can be fetched for a host.", evidence, hint, "no_wheels")


def _fetch(wanted: Platform, pinned: Sequence[str], options: Sequence[str], folder: Path) -> None:
    _require_plain(pinned)
    words = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    words += [f"--python-version={wanted['python']}", *(f"--platform={tag}" for tag in platform_tags(wanted))]
    if pinned:
        _run(wanted, [*words, *options, "--requirement=pinned"], pinned=pinned)


def download(wanted: WantedWheels, lines: Sequence[str], constraints: Sequence[str], folder: Path) -> None:
    """uv chooses the versions, since pip would decide `; sys_platform == "linux"` by this machine."""
    if not lines:
        return
    _require_plain(lines)
    options, own = _index_options(wanted["options"]), _pips_indexes(wanted)
    if any(option.startswith("--index-url=") for option in options):
        own = [option for option in own if not option.startswith("--index-url=")]
    words = [find_uv_bin(), "pip", "compile", "lines", "--constraints=constraints", "--only-binary=:all:"]
    words += [f"--python={sys.executable}", f"--python-version={wanted['python']}"]
    words += [f"--python-platform={_uv_platform(wanted)}", "--index-strategy=unsafe-best-match"]
    words += ["--no-header", "--no-annotate", *own, *options]
    chosen = _run(wanted, words, lines=lines, constraints=list(filter(FROM_AN_INDEX.fullmatch, constraints)))
    _fetch(wanted, chosen.splitlines(), options, folder)


def download_locked(wanted: WantedWheels, default_index: str, folder: Path) -> None:
    """Each package comes from the index that the lock has for it. uv checks the hashes on the host."""
    by_index: dict[str, list[str]] = {}
    for package in wanted["locked"]:
        if package["marker"] and not Marker(package["marker"]).evaluate(wanted["markers"]):
            continue
        if package["kind"] != "registry" or not package["source"].startswith(WEB):
            raise _not_from_an_index(f"{package['name']} comes from {plain(package['source'])}")
        by_index.setdefault(package["source"], []).append(f"{package['name']}=={package['version']}")
    configured = {plain(option.partition("=")[2]) for option in _pips_indexes(wanted)} | {plain(default_index)}
    for index, pinned in by_index.items():
        # pip's own settings may have a mirror of it, or its password.
        _fetch(wanted, pinned, [] if plain(index) in configured else [f"--index-url={index}"], folder)


def send_wheels(channel: Channel, missing: Missing, default_index: str, reporter: Reporter) -> None:
    if missing["is_uv"]:
        fact = f"{channel.endpoint.host} does not find the uv that was sent."
        raise UsageError(fact, missing["folder"], "Put uv in ~/.local/bin there.", "no_uv")
    reporter.note(f"{channel.endpoint.host}: {missing['why']} Fetching its wheels here.")
    wanted = missing["wanted"]
    folder = user_folder("cache") / "wheels" / hash_inputs(wanted)
    if wanted.get("locked"):
        download_locked(wanted, default_index, folder)
    download(wanted, wanted.get("lines", []), wanted.get("constraints", []), folder)
    download(wanted, wanted.get("tools", []), [], folder)
    try:
        download(wanted, wanted["builds"], [], folder)
    except UsageError:  # most projects run from the import path all the same
        reporter.note(f"What the project's own build needs could not be fetched: {', '.join(wanted['builds'])}.")
    folder.mkdir(parents=True, exist_ok=True)
    _send(channel, folder, missing["folder"], "the wheels", reporter)


def fetch_uv(wanted: Platform) -> Path:
    """A folder with uv for the host's platform, of the version that came with offsite."""
    installed, tags = importlib.metadata.distribution("uv"), platform_tags(wanted)
    folder = user_folder("cache") / "uv" / hash_inputs(installed.version, tags)
    if (folder / "uv").is_file():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        program = Path(temporary, "uv")
        own_tags = re.findall(r"(?m)^Tag: .*-((?:many|musl|mac)\S+)", installed.read_text("WHEEL") or "")
        if set(own_tags) & set(tags):
            shutil.copyfile(find_uv_bin(), program)
        else:
            # The program needs no Python, so the host's may be older than its wheel allows.
            _fetch({**wanted, "python": "3.12"}, [f"uv=={installed.version}"], [], Path(temporary))
            with zipfile.ZipFile(next(Path(temporary).glob("*.whl"))) as wheel:
                program.write_bytes(wheel.read(f"uv-{installed.version}.data/scripts/uv"))
        program.chmod(0o755)
        program.replace(folder / "uv")
    return folder


def send_uv(channel: Channel, missing: Missing, reporter: Reporter) -> None:
    reporter.note(f"{channel.endpoint.host}: {missing['why']} Sending it from here.")
    try:
        folder = fetch_uv(missing["wanted"])
    except UsageError as error:
        hint = "Put uv in ~/.local/bin there."
        raise UsageError("uv could not be fetched for the host.", error.evidence, hint, "no_uv") from None
    _send(channel, folder, missing["folder"], "uv", reporter)


def _send(channel: Channel, folder: Path, destination: str, what: str, reporter: Reporter) -> None:
    receiver = RemoteReceiver(channel, requests.tree.plan_push(folder=destination))
    require_all(transfer(source_of(str(folder)), receiver, reporter, what.removeprefix("the ")).problems, what)
