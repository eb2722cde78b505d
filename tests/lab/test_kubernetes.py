"""The lab's Kubernetes cluster, without the product."""

import json

from lab import BOARD, PYTHON, gate, wait_until
from lab.kubernetes import BARE_IMAGE, PYTHON_IMAGE, manifest


def pod(name, script, *, node=None, image=PYTHON_IMAGE, claims=("shared",), limits=None, role="job"):
    safe = {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}
    safe |= {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    container = {"name": "main", "image": image, "command": ["sh", "-c", script], "securityContext": safe}
    container["resources"] = {"limits": limits}
    container["volumeMounts"] = [{"name": claim, "mountPath": f"/{claim}"} for claim in claims]
    spec = {"containers": [container], "restartPolicy": "Never", "hostname": name, "subdomain": "pods"}
    spec["volumes"] = [{"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims]
    spec["nodeSelector"] = node and {"kubernetes.io/hostname": node}
    return manifest("Pod", name, spec=spec) | {"metadata": {"name": name, "labels": {"offsite/role": role}}}


def wait_for_pod(kube, name, text):
    def seen():
        return json.dumps(kube.get("pod", name)["status"])

    wait_until(lambda: text in seen(), lambda: f"{text} in {seen()}")


def test_an_ordinary_user_runs_restricted_pods_that_reach_the_lab(lab, client, kube):
    lab.add_name("store.example")
    lab.serve(PYTHON, "-um", "http.server", "80", "--directory", BOARD).wait_for("Serving")
    (lab.board / "greeting").write_text("hello")
    kube.add_claim("frozen", read_only=True)
    kube.add_claim("closed", mode=0o755)
    claims = ("shared", "single", "frozen", "closed")
    large = {"cpu": 8, "memory": "32Gi", "nvidia.com/gpu": 4}
    objects = [
        manifest("Service", "pods", spec={"clusterIP": "None", "selector": {"offsite/role": "job"}}),
        pod("access", "sleep 600", claims=claims, role="access"),
        pod("server", f"exec python3 -m http.server -d {BOARD}", node="node2", limits=large),
        pod("greedy", "exec python3 -c 'b\"x\" * 2**30'", limits={"memory": "64Mi"}),
        pod("bare", f"which python3 || echo none >{BOARD}/bare", image=BARE_IMAGE),
    ]
    client.sh("kubectl create -f -", input="\n".join(map(json.dumps, objects))).check()
    client.sh("kubectl get nodes").refused(1, "forbidden")
    client.sh(f"kubectl run root --image {PYTHON_IMAGE}").refused(1, "restricted")
    client.sh("kubectl wait --for=condition=Ready --timeout=80s pod/access pod/server").check()

    def inside(*words):
        return client.start("kubectl", "exec", "access", "--", *words).wait()

    fetch = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1] + '/greeting').read().decode())"
    for address in ("http://store.example", "http://server.pods:8000"):
        wait_until(lambda: inside("python3", "-c", fetch, address).stdout == "hello\n", address)  # noqa: B023
    assert (
        inside(PYTHON, "-c", "import os, torch; print(os.getuid(), torch.ones(2).sum().item())").stdout == "1000 2.0\n"
    )
    written = inside("bash", "-c", "hostname | rev | tee /{shared,single,frozen,closed}/name")
    written.refused(1, "/frozen/name: Read-only", "/closed/name: Permission denied")
    assert kube.files_holding("ssecca") == [str(kube.claims[name] / "name") for name in ("shared", "single")]
    forward = client.start("kubectl", "port-forward", "server", "8000").wait_for("Forwarding")
    assert client.start(PYTHON, "-c", fetch, "http://127.0.0.1:8000").wait().stdout == "hello\n"
    forward.kill()
    wait_for_pod(kube, "greedy", "OOMKilled")
    wait_for_pod(kube, "bare", "Succeeded")
    assert (lab.board / "bare").read_text() == "none\n"
    assert [each.command for each in kube.strays(patience=0)] == [f"python3 -m http.server -d {BOARD}"]
    kube.kill("http.server")
    wait_for_pod(kube, "server", '"exitCode": 137')

    kube.quota({"pods": 0})
    kube.kubectl("create", "-f", "-", input=json.dumps(pod("more", "true"))).refused(1, "exceeded quota")
    kube.expire_token()
    lab.client().sh("kubectl get pods").refused(1, "logged in")
    kube.renew_token()
    kube.forget_calls()
    kube.intercept('"$real" "$@" | wc -l')
    assert client.sh("kubectl get pods -o name").stdout == "4\n"
    assert kube.calls("get") == ["kubectl get pods -o name"]


def test_pods_outlive_a_cut_and_the_api_server_but_not_the_power(lab, client, kube):
    assert not kube.pods() and not kube.processes()
    script = f"trap 'touch /shared/told; exit' TERM; {gate()}; touch /shared/alive; {gate('never')}"
    kube.create(
        pod("cut", script, node="node1"), pod("evicted", script, node="node2"), pod("off", script, node="node2")
    )
    for name in ("cut", "evicted", "off"):
        wait_for_pod(kube, name, '"phase": "Running"')
    told, alive = kube.claims["shared"] / "told", kube.claims["shared"] / "alive"

    kube.cut("node1")
    kube.evict("evicted")
    wait_until(told.exists, "the evicted pod's signal")
    told.unlink()
    kube.power_off("node2")
    assert not kube.node("node2").processes()
    kube.power_on("node2")
    wait_for_pod(kube, "off", '"phase": "Failed"')
    assert kube.get("node", "node2")["status"]["allocatable"]["nvidia.com/gpu"] == "4"
    wait_for_pod(kube, "cut", "DeletionByTaintManager")
    kube.stop_api()
    client.sh("kubectl get pods").refused(1, "refused")
    lab.open_gate()
    wait_until(alive.exists, "the cut pod's file")
    kube.start_api()
    assert not told.exists()
    kube.heal("node1")
    wait_until(told.exists, "the cut pod's signal")
