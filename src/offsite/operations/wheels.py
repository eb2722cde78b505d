"""Fetches wheels for a host that reaches no package index, and sends them."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from ..agent.environments.cache import digest
from ..agent.environments.indexes import EXTRA_OPTIONS, INDEX_OPTIONS, split_options
from ..agent.errors import UsageError
from ..agent.tree.receiver import require_all
from ..agent.tree.source import source_of
from ..agent.wire import Json
from ..channel.connection import Channel
from ..channel.transfer import RemoteReceiver, transfer
from ..config.folders import user_folder
from .report import Reporter

# The host writes the request, so nothing in it may name a local file or make this machine run a package's code.
FROM_AN_INDEX = re.compile(
    r"[A-Za-z0-9][\w.-]*(?: *@ *https://\S+\.whl)?(?:[ \t\[(<>=!~;][\w \t\[\]()<>=!~;,.*+:'\"-]*)?"
)
OLD_MANYLINUX = {5: "manylinux1", 12: "manylinux2010", 17: "manylinux2014"}


def platform_tags(wanted: Json) -> list[str]:
    machine = wanted["markers"]["platform_machine"]
    if wanted["macos"]:
        return ["macosx_{}_{}_{}".format(*[*wanted["macos"].split("."), "0"][:2], machine)]
    tags = [] if wanted["glibc"] else ["musllinux_1_2", "musllinux_1_1"]
    for minor in range(int(wanted["glibc"].split(".")[1]), 4, -1) if wanted["glibc"] else ():
        tags += [f"manylinux_2_{minor}", *filter(None, [OLD_MANYLINUX.get(minor)])]
    return [f"{tag}_{machine}" for tag in [*tags, "linux"]]


def _index_options(options: list[str]) -> list[str]:
    kinds = {"--index-url": INDEX_OPTIONS, "--extra-index-url": EXTRA_OPTIONS, "--find-links": ("-f", "--find-links")}
    found = [(flag, value) for flag, names in kinds.items() for value in split_options(options, names)[0]]
    remote = [f"{flag}={value}" for flag, value in found if value.startswith(("http://", "https://"))]
    return remote + ["--pre"] * ("--pre" in options)


def download(wanted: Json, lines: list[str], constraints: list[str], folder: Path) -> None:
    if refused := [line for line in lines if not FROM_AN_INDEX.fullmatch(line)]:
        hint = "Put a wheel of it in the project, and name that file in the requirements."
        raise UsageError("Only wheels from an index can be fetched for a host.", refused[0], hint, "no_wheels")
    version = wanted["markers"]["python_full_version"].rstrip("+")
    words = [sys.executable, "-I", str(Path(__file__).with_name("foreign_pip.py")), json.dumps(wanted["markers"])]
    words += ["download", "--only-binary=:all:", f"--python-version={version}", f"--dest={folder}"]
    words += [*(f"--platform={tag}" for tag in platform_tags(wanted)), *_index_options(wanted["options"])]
    with tempfile.TemporaryDirectory() as empty:
        for option, listed in (("requirement", lines), ("constraint", filter(FROM_AN_INDEX.fullmatch, constraints))):
            Path(empty, option).write_text("\n".join(listed), "utf-8")
            words.append(f"--{option}={option}")
        env = os.environ | {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1"}
        done = subprocess.run(words, cwd=empty, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        evidence = "\n".join((done.stderr or done.stdout).splitlines()[-10:])
        hint = (
            f"Each package needs a wheel for Python {version} on the host. Build any other, and put it in the project."
        )
        raise UsageError("The wheels for the host could not be fetched.", evidence, hint, "no_wheels")


def send_wheels(channel: Channel, wanted: Json, reporter: Reporter) -> None:
    reporter.note(f"{channel.place.host}: {wanted['why']} Fetching its wheels here.")
    request = {key: value for key, value in wanted.items() if key not in ("folder", "why")}
    folder = user_folder("cache") / "wheels" / digest(request)
    # Apart, since requirements with hashes allow none without.
    for lines, constraints in ((wanted["lines"], wanted["constraints"]), (wanted["tools"], [])):
        if lines:
            download(wanted, lines, constraints, folder)
    folder.mkdir(parents=True, exist_ok=True)
    receiver = RemoteReceiver(channel, "tree.plan_push", folder=wanted["folder"])
    require_all(transfer(source_of(str(folder)), receiver, reporter, "wheels").problems, "the wheels")
