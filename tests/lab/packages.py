"""A package index at the lab's address, and a conda channel in a folder. Both are made from what is here."""

import hashlib
import importlib.metadata
import io
import json
import os
import tarfile
import zipfile
from pathlib import Path

from .machine import BOARD
from .needs import PYTHON, need, tool

PORT, CLOSED_PORT = 8400, 8401


def write_wheel(folder, name, version, files, requires=(), tag="py3-none-any"):
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {line}\n" for line in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: lab\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **files,
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
    return folder / f"{name}-{version}-{tag}.whl"


class Index:
    """Serves the real `click`, and `labmath` 1.0 and 2.0, which need it."""

    def __init__(self, lab):
        self.lab, self.folder = lab, lab.board / "index"
        self.url = f"http://{lab.address}:{PORT}/"
        self._settings = []
        self.repack("click")
        for version in ("1.0", "2.0"):
            self.add("labmath", version, requires=["click"])
        words = [PYTHON, "-u", "-m", "http.server", str(PORT), "--bind", lab.address, "-d", f"{BOARD}/index"]
        self._server = lab.serve(*words).wait_for("Serving HTTP")

    def add(self, name, version, **options):
        write_wheel(self.folder / name, name, version, {f"{name}.py": f"VERSION = {version!r}\n"}, **options)

    def repack(self, name):
        """Offers a package that is installed here."""
        installed = importlib.metadata.distribution(name)
        paths = [path for path in installed.files if path.suffix != ".pyc" and path.parts[0] != ".."]
        own = [path for path in paths if not path.parts[0].endswith("-info") or path.name == "entry_points.txt"]
        write_wheel(
            self.folder / name, name, installed.version, {str(path): path.locate().read_bytes() for path in own}
        )

    def offer_to(self, *machines, port=PORT):
        settings = f"[global]\nindex-url = http://{self.lab.address}:{port}/\ntrusted-host = {self.lab.address}\n"
        self._settings += [machine.write("/etc/pip.conf", settings) for machine in machines]

    def cut_off(self, *machines):
        self.offer_to(*machines, port=CLOSED_PORT)

    def downloads(self, name, machine):
        lines = self._server.output.splitlines()
        return sum(line.startswith(f"{machine.address} ") and f'"GET /{name}/{name}-' in line for line in lines)

    def close(self):
        self._server.kill()
        for file in self._settings:
            file.unlink(missing_ok=True)


def add_uv(host):
    uv = Path(PYTHON).with_name("uv")
    need(uv.exists(), "uv: pip install uv")
    host.write("~/.local/bin/uv", f'#!/bin/sh\nexec {uv} "$@"\n', mode=0o755)


def conda_channel(lab):
    """A channel with one package, `labtool`: a program, a Python and an activation script."""
    need(tool("micromamba"), "micromamba in /usr/local/bin")
    facts = {"name": "labtool", "version": "1.0", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
    files = {
        "bin/labtool": "#!/bin/sh\necho labtool works\n",
        "bin/python3": '#!/bin/sh\nexec /usr/bin/python3 "$@"\n',
        "etc/conda/activate.d/labtool.sh": "export LABTOOL=activated\n",
    }
    files |= {"info/files": "\n".join(files), "info/index.json": json.dumps(facts)}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:bz2") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    content, name = packed.getvalue(), "labtool-1.0-0.tar.bz2"
    facts |= {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    native = "linux-" + os.uname().machine.replace("x86_64", "64")
    for platform, packages in (("noarch", {name: facts}), (native, {})):
        (lab.board / "channel" / platform).mkdir(parents=True)
        (lab.board / "channel" / platform / "repodata.json").write_text(json.dumps({"packages": packages}))
    (lab.board / "channel/noarch" / name).write_bytes(content)
    return f"file://{BOARD}/channel"
