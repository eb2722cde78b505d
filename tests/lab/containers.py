"""Real Podman and Apptainer on a host, with an image made from this machine's own files."""

import re
import shutil
import subprocess
import zipfile
from pathlib import Path

from .needs import REPO, need, need_commands, need_root, tool

IMAGE = "localhost/lab-python:latest"
CONTAINER_TOOLS = ("docker", "podman", "apptainer", "singularity")
PROGRAMS = ("sh", "bash", "env", "rm", "cat", "cp", "id", "mkdir", "sleep", "touch", "grep", "tr", "paste", "python3")
SYSTEM_PIP, PIP_IN_IMAGE = Path("/usr/lib/python3/dist-packages/pip"), "/usr/share/python-wheels/pip-0.whl"
# The lab's machines have no cgroups, and ordinary users no /dev/fuse or /dev/net/tun.
CONTAINERS_CONF = """\
[containers]
cgroups = "disabled"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "crun"
"""


def pack_modules(folder, top, archive):
    """Podman copies and deletes an image file by file, so thousands of modules go in one zip, compiled."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(archive, "w") as packed:
        for source in folder.rglob("*.py"):
            name = source.relative_to(top)
            if name.parts[0] not in ("test", "lib2to3", "idlelib", "sitecustomize.py") and source.exists():
                compiled = next(source.parent.glob(f"__pycache__/{source.stem}.*[0-9].pyc"), source)
                packed.write(compiled, name.with_suffix(compiled.suffix))


def image_folder(lab):
    """A root file system with a shell, Python and pip, at a path that every machine sees. Made once."""
    root = lab.folder / "image"
    if root.exists():
        return root
    need(SYSTEM_PIP.is_dir(), "the system's pip: apt-get install python3-pip")
    for folder in ("usr/bin", "usr/lib", "usr/lib64", "etc", "tmp", "proc", "sys", "dev", "home", "mnt", "var/tmp"):
        (root / folder).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    programs = [Path("/usr/bin", name) for name in PROGRAMS]
    library = Path("/usr/lib", programs[-1].resolve().name)
    shutil.copytree(library / "lib-dynload", root / library.relative_to("/") / "lib-dynload")
    shutil.copy(library / "os.py", root / library.relative_to("/"))  # by which Python finds its library
    pack_modules(library, library, root / "usr/lib" / f"{library.name.replace('.', '')}.zip")
    pack_modules(SYSTEM_PIP, SYSTEM_PIP.parent, root / PIP_IN_IMAGE[1:])
    (root / "usr/lib/python3/dist-packages").mkdir(parents=True)
    (root / "usr/lib/python3/dist-packages/pip.pth").write_text(PIP_IN_IMAGE)
    linked = subprocess.run(["ldd", *programs, *library.glob("lib-dynload/*.so")], capture_output=True, text=True)
    for file in {*programs, *map(Path, re.findall(r"(/\S+) \(0x", linked.stdout))}:
        copy = root / file.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    (root / "usr/bin/python").symlink_to("python3")
    (root / "etc/lab-image").write_text("the lab's image\n")
    for name in ("passwd", "group"):
        (root / "etc" / name).write_text("root:x:0:0::/:/bin/sh\n" if name == "passwd" else "root:x:0:\n")
    subprocess.run(["tar", "-C", root, "-cf", root.with_suffix(".tar"), "."], check=True)
    return root


def add_podman(host, image=IMAGE):
    """Rootless Podman for alice, with the image and, as the NVIDIA toolkit would write it, a CDI file."""
    need_root("Podman's ranges of user ids")
    need_commands("podman crun uidmap", "podman", "crun", "newuidmap")
    for name in ("subuid", "subgid"):
        host.write(f"/etc/{name}", "alice:200000:65536\n")
    # The kernel lets a user mount /proc only if one is in full view, and the lab's has a boot id laid over it.
    host.sh("mkdir -p /run/proc && mount -t proc proc /run/proc").check()
    host.write("/etc/containers/containers.conf", CONTAINERS_CONF)
    host.write("~/.config/containers/storage.conf", '[storage]\ndriver = "overlay"\n')
    devices = "".join(
        f'- name: "{gpu.uuid}"\n  containerEdits:\n    env: ["LAB_GPU_{index}={gpu.uuid}"]\n'
        for index, gpu in enumerate(host.gpus[index] for index in range(len(host.gpus)))
    )
    if devices:
        host.write("/etc/cdi/nvidia.yaml", f'cdiVersion: "0.5.0"\nkind: nvidia.com/gpu\ndevices:\n{devices}')
    host.write("/tmp/image.tar", image_folder(host.lab).with_suffix(".tar").read_bytes())
    host.run("podman", "import", "--change=ENV IN_IMAGE=yes", "/tmp/image.tar", image, user="alice").check()


def containers_on(host):
    return host.run("podman", "ps", "--all", "--quiet", user="alice").check().stdout.split()


def stop_podman(host):
    """Podman keeps one process for each user, which would count as a stray."""
    host.run("podman", "system", "migrate", user="alice").check()


def add_apptainer(host):
    """Returns the path of the image, which is a folder: a SIF file would need /dev/fuse."""
    found = shutil.which("apptainer", path=REPO / ".cache/apptainer/bin") or tool("apptainer")
    need(found, "Apptainer: scripts/test fetches it where micromamba is installed")
    need_root("the user namespace that Apptainer makes")
    prefix = Path(found).resolve().parents[1]
    host.extra_mounts += [("bind", str(prefix), "/run/apptainer"), ("bind", str(image_folder(host.lab)), "/run/image")]
    host.reboot()
    host.install("apptainer", 'exec /run/apptainer/bin/apptainer "$@"')
    return "/run/image"
