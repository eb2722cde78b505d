"""What a new machine is given: no upgrades, Docker with BuildKit, and a login to Google's registries.

The machines have no systemd, package index or registry, so scripts stand in for sudo, systemctl, apt-get and docker.
"""

import pytest
from lab import BOARD

from offsite.backends.google.agent.guest import registries_in

SUDO = '#!/bin/sh\nshift; AS_ROOT=1 exec "$@"\n'
SYSTEMCTL = f"""#!/bin/sh
echo "systemctl $*" >> {BOARD}/calls
[ "$1" = is-active ] && mkdir /tmp/upgraded 2>/dev/null && echo activating
exit 0
"""
APT_GET = f"""#!/bin/bash
if [[ "$*" == *update ]] && mkdir /tmp/updated 2>/dev/null; then
    echo "E: Could not get lock /var/lib/apt/lists/lock. It is held by process 900 (apt-get)" >&2; exit 100
fi
echo "apt-get $*" >> {BOARD}/calls
[[ "$*" != *docker.io* ]] || ln -s /usr/local/bin/not-yet-docker /tmp/docker
[[ "$*" != *docker-buildx ]] || touch /tmp/buildx
"""
# Before version 23, `docker build` is the old builder even where buildx is installed.
DOCKER = f"""#!/bin/bash
[ "$1 $2" = "buildx version" ] && exec test -e /tmp/buildx
[ -n "$AS_ROOT" ] || exit 1
case "$1" in
build) echo "the --mount option requires BuildKit" >&2; exit 1;;
login) echo "login ${{@: -1}} $(cat)" >> {BOARD}/calls; touch /tmp/logged-in;;
pull|buildx) [ -e /tmp/logged-in ] && echo "denied: no reader" >&2 || echo "denied: Unauthenticated" >&2; exit 1;;
image) exit 1;;
esac
"""


def test_a_new_machine_is_readied_for_a_private_image(client, cloud, targets, lab):
    scripts = {"sudo": SUDO, "systemctl": SYSTEMCTL, "apt-get": APT_GET, "not-yet-docker": DOCKER}
    files = {f"/usr/local/bin/{name}": text for name, text in scripts.items()}
    cloud.host_options = {"hide": ["docker", "podman"], "files": files}
    client.run("vm", "create", "box", "--on", "vm", "--gpus", "0").check()
    program = lab.hosts["box"].path("/usr/local/bin/docker")
    program.unlink(missing_ok=True)
    program.symlink_to("/tmp/docker")

    def calls():
        lines = (lab.board / "calls").read_text().splitlines()
        (lab.board / "calls").write_text("")
        return lines

    def run(*options):
        return client.run("run", "--vm", "box", "--gpus", "0", *options, "true")

    mask, *looks = calls()
    assert mask == "systemctl mask --now apt-daily.timer apt-daily-upgrade.timer" and len(looks) == 2

    run("--image", "example.org/gcr.io/trainer").refused(125, "Unauthenticated", "Artifact Registry")
    assert [line.split()[-1] for line in calls() if not line.startswith("systemctl")] == ["update", "docker.io"]

    run("--image", "us-docker.pkg.dev/lab/images/trainer").refused(125, "no reader", "roles/artifactregistry.reader")
    assert "login https://us-docker.pkg.dev token-of-box" in calls()

    client.write("Dockerfile", "FROM gcr.io/lab/base\nRUN --mount=type=cache,target=/x true\n")
    run("-o", "dockerfile=Dockerfile").refused(125, "no reader")
    *_, install, login = calls()
    assert install.endswith("install --no-remove docker-buildx") and login == "login https://gcr.io token-of-box"


def test_docker_lets_a_container_on_a_tpu_lock_its_memory(client, cloud, targets, lab):
    docker = f'#!/bin/sh\n[ "$1" != run ] || {{ echo "$*" >> {BOARD}/started; exit 1; }}\n'
    cloud.host_options = {"hide": ["podman"], "files": {"/usr/local/bin/docker": docker}}
    client.run("run", "--on", "pod", "--tpu", "v4-8", "--image", "python", "true")
    assert {"--privileged", "--ulimit=memlock=-1:-1"} <= set((lab.board / "started").read_text().split())


@pytest.mark.parametrize(
    ("dockerfile", "arguments", "registries"),
    [
        ("FROM --platform=linux/amd64 eu.gcr.io/p/i AS base\r\n", {}, ["eu.gcr.io"]),
        ("ARG REGION=us\nFROM ${REGION}-docker.pkg.dev/p/r/i\n", {}, ["us-docker.pkg.dev"]),
        ("ARG BASE=python\nFROM $BASE\n", {"BASE": "us-east4-docker.pkg.dev/p/r/i"}, ["us-east4-docker.pkg.dev"]),
        ("FROM python\nCOPY --from=gcr.io/p/i /a /a\n", {}, ["gcr.io"]),
        ("# FROM gcr.io/p/i\nFROM gcr.io.example.org/i\nFROM notgcr.io/i\n", {}, []),
    ],
)
def test_the_registries_of_a_dockerfile(dockerfile, arguments, registries):
    assert registries_in(dockerfile, arguments) == registries
