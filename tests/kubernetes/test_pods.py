"""What only Kubernetes does to a run, on a real cluster. The behaviour suite has the rest."""

import json
import os
import signal
import time

import pytest
from lab import BOARD, PYTHON, bash, gate, held, wait_until
from lab.kubernetes import BARE_IMAGE, PYTHON_IMAGE, manifest

from offsite.backends.kubernetes.listing import wait_from

ON = ["--on", "kube"]
JOB_PODS = "offsite/role=job"
# The job is its own witness: the lock is the kernel's, and every pod has the same kernel.
ALONE = f"exec 9>>{BOARD}/lock; flock -n 9 || echo overlap >>{BOARD}/journal; echo $OFFSITE_ATTEMPT >>{BOARD}/journal"


def live_pods(kube):
    return [pod for pod in kube.pods(JOB_PODS) if pod["status"]["phase"] in ("Pending", "Running")]


def waits_for(user, name, reason):
    return wait_until(lambda: (run := user.show(name))["reason"] == reason and run["message"], lambda: user.show(name))


def test_an_evicted_run_saves_and_its_next_attempt_needs_no_laptop(user, kube, lab):
    save = "trap 'echo saved >outputs/last; exit 0' TERM"
    job = bash(ALONE, "cat outputs/last && [ $OFFSITE_ATTEMPT = 2 ] && echo resumed", save, "echo ready", gate("never"))
    user.detach(*ON, "--name", "r", "--attempts", "2", "--secret", "TOKEN", *job, env={"TOKEN": "hunter2-in-a-pod"})
    user.wait_for_log("r", "ready")
    assert "hunter2" not in json.dumps([kube.jobs(), kube.pods(), kube.get("secrets,configmaps"), kube.calls()])
    user.close()

    kube.evict(live_pods(kube)[0])

    wait_until(lambda: (lab.board / "journal").read_text() == "1\n2\n")
    user.wait_for_log("r", "resumed\nready")
    kube.evict(user.show("r")["hosts"][0])
    user.run("wait", "r").check(125)
    run = user.show("r")
    assert (run["state"], run["attempt"], run["exit_code"]) == ("preempted", 2, 0)
    assert "evicted" in run["message"] and "Kubernetes says: Killing" in run["notes"][-1]
    wait_until(lambda: not live_pods(kube), "the pod that replaces it to leave")
    assert (lab.board / "journal").read_text() == "1\n2\n"


def test_a_pod_that_runs_on_behind_a_cut_is_never_joined_by_its_replacement(user, kube, lab):
    job = bash(ALONE, "echo ready", gate(), "echo weights >outputs/model")
    user.run("ps").check()
    access = kube.pods("offsite/role=access")[0]["spec"]["nodeName"]
    other = next(str(node) for node in kube.nodes if str(node) != access)
    # The job goes where the access pod is not, and then leaves its replacement no choice.
    kube.admin("cordon", access).check()
    try:
        user.detach(*ON, "--name", "r", "--attempts", "3", *job)
        user.wait_for_log("r", "ready")
    finally:
        kube.admin("uncordon", access).check()
    (first,) = live_pods(kube)

    kube.cut(other)
    kube.admin("cordon", other).check()
    try:
        kube.kubectl("delete", "pod", first["metadata"]["name"], "--force").check()
        replaced = wait_until(lambda: [pod for pod in kube.pods(JOB_PODS) if pod["status"]["phase"] == "Failed"])
    finally:
        kube.admin("uncordon", other).check()

    assert replaced[0]["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 75
    assert user.show("r").items() >= {"state": "running", "attempt": 1}.items()
    lab.open_gate()
    user.run("wait", "r").check()
    assert (lab.board / "journal").read_text() == "1\n"
    kube.kubectl("delete", "jobs", f"--selector={JOB_PODS}").check()


@pytest.mark.timeout(600)
def test_a_pod_that_loses_its_lease_kills_its_job_before_the_next_starts_and_no_pod_idles(user, kube, lab):
    job = bash(ALONE, "[ $OFFSITE_ATTEMPT = 2 ] && exit", gate("never"))
    user.detach(*ON, "--name", "r", "--attempts", "2", *job)
    user.close()
    journal = lab.board / "journal"
    wait_until(lambda: journal.exists() and journal.read_text() == "1\n")
    (records,) = kube.claims["shared"].glob("offsite/.offsite/projects/*/runs/r/attempts/1")

    (records / "pulse").unlink()

    wait_until(lambda: journal.read_text() != "1\n", "the next attempt", timeout=240)
    assert journal.read_text() == "1\n2\n"
    wait_until(lambda: not kube.processes(), "the access pod to end by itself", timeout=120)
    user.run("wait", "r").check()
    assert user.show("r")["earlier_attempts"][0]["state"] == "lost"


def test_show_says_why_a_pod_waits(user, kube, lab):
    user.detach(*ON, "--name", "big", "--gpus", "a100:5", "true")
    assert "2 Insufficient nvidia.com/gpu" in waits_for(user, "big", "waiting_for_gpus")
    user.run("run", *ON, "--no-queue", "--gpus", "5", "true").refused(75, "Insufficient nvidia.com/gpu")
    user.detach(*ON, "--name", "odd", "--gpus", "h100", "true")
    assert "node affinity" in waits_for(user, "odd", "no_node")
    kube.kubectl("delete", "job", user.show("odd")["job_id"]).check()
    assert user.show("odd").items() >= {"state": "stopped", "reason": "cancelled"}.items()
    user.run("stop", "big").check()
    assert kube.jobs(JOB_PODS) == []

    kube.quota({"requests.nvidia.com/gpu": 1})
    user.detach(*ON, "--name", "over", "--gpus", "2", "true")
    assert "exceeded quota" in waits_for(user, "over", "quota")
    (host,) = user.json("gpus", *ON)
    assert host["partitions"][0].items() >= {"gpus_total": 1, "gpus_free": 1, "nodes": None}.items()
    kube.quota(None)
    user.run("wait", "over").check()

    # The access pod has the image already, so only the job's own pod can lack it.
    user.detach(*ON, "--name", "image", "-o", 'node_selector={gate="open"}', "true")
    waits_for(user, "image", "no_node")
    kube.kubectl("set", "image", "pods", "--selector", JOB_PODS, "main=localhost/absent:1").check()
    kube.admin("label", "node", "node1", "gate=open").check()
    try:
        assert "localhost/absent:1" in waits_for(user, "image", "image")
    finally:
        kube.admin("label", "node", "node1", "gate-").check()
    user.run("stop", "image").check()

    kube.quota({"requests.nvidia.com/gpu": 0})
    user.detach(*ON, "--name", "volume", "--gpus", "1", "true")
    kube.kubectl("delete", "persistentvolumeclaim", "shared", "--wait=false").check()
    kube.quota(None)
    assert '"shared" is being deleted' in waits_for(user, "volume", "volume")
    user.run("stop", "volume").check()


def test_a_kill_for_memory_is_named_and_data_loaders_have_room(user, kube):
    fill = "open('/dev/shm/batch', 'wb').write(bytes(80 << 20)); print('loaded', flush=True); b'x' * (900 << 20)"
    result = user.run("run", *ON, "--name", "r", "--memory", "400M", "--attempts", "2", "python3", "-c", fill)
    result.refused(125, "--memory")
    assert result.stdout == "loaded\n"
    assert user.show("r").items() >= {"reason": "out_of_memory", "exit_code": 137, "attempt": 1}.items()


def test_what_cannot_serve_is_refused_with_the_cure(user, kube):
    def run(*options):
        return user.run("run", *ON, *options, "true")

    kube.add_claim("roots", mode=0o755)
    run("--image", BARE_IMAGE).refused(125, "no Python", BARE_IMAGE)
    run("--image", "localhost/absent:1").refused(125, "cannot be pulled", "imagePullSecrets")
    run("-o", "volume=typo").refused(2, "typo", "roots, shared, single")
    run("-o", "volume=roots").refused(2, "cannot write", "runAsUser")
    run("-o", "volume=single", "--nodes", "2").refused(2, "ReadWriteMany")
    run("-o", "output=/tmp/out").refused(2, "not on a volume")
    scratch = "containers: [{name: main, volumeMounts: [{name: s, mountPath: /scratch}]}]"
    user.write("pod.yaml", f"spec: {{volumes: [{{name: s, emptyDir: {{}}}}], {scratch}}}")
    run("-o", "pod=pod.yaml", "-o", "output=/scratch/out").refused(2, "not on a volume")
    user.run("push", "pod.yaml", *ON, "--to", "/tmp/pod.yaml").refused(2, "not on a volume")
    run("-o", "context=typo").refused(125, "get-contexts")
    run("-o", "namespace=default").refused(125, "role `edit`")
    run("--gpus", "all").refused(2, "Give a number")
    run("--gpus", "mi300").refused(2, "node_selector")
    user.write("Dockerfile", "FROM scratch")
    run("-o", "dockerfile=Dockerfile").refused(2, "builds no images")
    for text, words in {
        "tolerations: []": "`tolerations`",
        "spec: {containers: [{name: trainer}]}": "trainer",
        "spec: {containers: [{name: main, command: [sh]}]}": "`command`",
        "spec: {tolerashuns: []}": "tolerashuns",
        "spec: [": "pod.yaml",
    }.items():
        user.write("pod.yaml", text)
        assert words in run("-o", "pod=pod.yaml").stderr
    assert user.json("ps", "--all") == [] and kube.jobs(JOB_PODS) == []
    kube.expire_token()
    run().refused(125, "refused your login")
    kube.intercept("sleep 600; exit")  # as a login plugin that waits for a browser
    run("-o", "context=lab", "-o", "timeout=1s").refused(125, "did not answer")
    wait_until(lambda: not [each for each in user.machine.processes() if each.name == "sleep"], "the plugin to end")


@pytest.mark.parametrize("name", ["theirs", "kube"])
def test_a_projects_image_runs_only_once_its_target_is_named(user, kube, name):
    where = f'kind = "kubernetes"\nnamespace = "{kube.namespace}"\nvolume = "single"' if name == "theirs" else ""
    user.write("offsite.toml", f'[targets.{name}]\n{where}\nimage = "{PYTHON_IMAGE}"')
    if name == "theirs":
        (user.home / ".config/offsite/config.toml").unlink()
    for command in ("ps", "gpus", "doctor", "clean", "logs x", "wait x"):
        assert f"add --on {name}" in user.run(*command.split()).output, command
    user.run("run", "true").check()
    assert kube.jobs("offsite/role=access") == []
    user.run("run", "--on", name, "--name", "there", "true").check()
    assert user.show("there")["state"] == "succeeded"


def test_the_access_pod_fits_a_limit_range_and_joins_a_queue_only_where_it_must(user, kube):
    kube.create(manifest("LimitRange", "small", spec={"limits": [{"type": "Container", "max": {"memory": "2Gi"}}]}))
    user.run("run", *ON, "true").refused(125, "maximum memory", "access_resources")
    user.configure('access_resources = { memory = "1Gi" }\nqueue = "gpus"')
    kube.intercept(
        """
        case $* in *create*) job=$(cat) ;; *) exec "$real" "$@" ;; esac
        case $job in *queue-name*) exec "$real" "$@" <<<"$job" ;; esac
        echo 'admission webhook "queues" denied the request' >&2; exit 1
        """
    )
    kube.forget_calls()

    result = user.run("run", *ON, "--grid", "x=1,2", "echo", "{{x}}").check()

    assert "room for 2 pods at once" in result.stderr
    assert len(kube.calls("create")) == 3  # the access pod twice, and the sweep


def test_a_claim_that_a_kubelet_is_refused_for_a_moment_is_waited_for():
    said = 'FailedMount: failed to fetch PVC from API server: persistentvolumeclaims "shared" is forbidden'
    assert wait_from(said)["reason"] == "volume"


def test_a_silent_pod_is_named_and_one_that_is_killed_whole_is_followed_whoever_looks_first(user, kube, lab):
    user.detach(*ON, "--name", "r", "--attempts", "2", *bash("[ $OFFSITE_ATTEMPT = 2 ] && exit", *held()[2:]))
    user.wait_for_log("r", "ready")
    kube.kill("kubernetes.agent.pod", signal.SIGSTOP)
    (pulse,) = kube.claims["shared"].glob("offsite/.offsite/projects/*/runs/r/attempts/1/pulse")
    os.utime(pulse, (time.time() - 60,) * 2)
    assert user.show("r").items() >= {"state": "running", "reason": "node_silent"}.items()

    kube.kill("kubernetes.agent.pod")

    user.run("wait", "r").check()
    assert user.show("r")["earlier_attempts"][0]["state"] == "lost"


def test_runs_on_several_nodes_do_not_keep_each_others_nodes(user, kube, lab):
    def pods_of(name, phase):
        return [pod for pod in live_pods(kube) if name in pod["metadata"]["name"] and pod["status"]["phase"] == phase]

    whole = [*ON, "--nodes", "2", "--gpus", "4"]
    user.detach(*ON, "--name", "busy", "--gpus", "4", *held())
    user.wait_for_log("busy", "ready")
    user.detach(*whole, "--name", "older", "true")
    wait_until(lambda: pods_of("older", "Running"))
    sweep = user.run("run", "-d", *whole, "--name", "younger", "--grid", "x=1,2", "echo", "{{x}}").check()
    assert "one at a time" in sweep.stderr
    wait_until(lambda: len(pods_of("younger", "Pending")) == 2)

    kube.evict(pods_of("older", "Pending")[0])  # so that the node which comes free goes to the younger
    lab.open_gate()

    user.run("wait", "older").check()
    assert len(pods_of("younger", "Pending") + pods_of("younger", "Running")) <= 2
    user.run("stop", "younger").check()


def test_a_patch_and_a_queue_reach_the_job_and_doctor_finds_no_fault(user, kube):
    patch = (
        "metadata: {labels: {team: vision}}\r\nspec:\r\n  containers: [{name: main, env: [{name: A, value: é}]}]\r\n"
    )
    (user.project / "pod.yaml").write_text(patch, encoding="utf-16")
    options = ["-o", "pod=pod.yaml", "-o", "queue=gpus", "-o", "volume=single", "--cpus", "2", "--partition", "p"]

    result = user.run("run", *ON, *options, *bash("echo $A $(id -u) $NVIDIA_VISIBLE_DEVICES")).check()

    assert result.stdout == "é 1000 void\n" and "`partition` has no effect" in result.stderr
    (job,) = kube.jobs(JOB_PODS)
    assert job["metadata"]["labels"].items() >= {"team": "vision", "kueue.x-k8s.io/queue-name": "gpus"}.items()
    assert job["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "2"}
    assert "with the claim shared" in user.run("doctor", *ON).check().stdout
    wait_until(lambda: not kube.jobs(JOB_PODS)[0]["status"].get("active"))
    assert "removed the Job" in user.run("clean").check().output and kube.jobs(JOB_PODS) == []


def test_torchrun_spans_two_pods_and_exec_and_forward_reach_each(user, kube, lab):
    user.write(
        "train.py",
        f"""
        import http.server, os, threading, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
        server = http.server.HTTPServer(("127.0.0.1", 8000), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print("total", int(total), "in attempt", os.environ["OFFSITE_ATTEMPT"], flush=True)
        while not os.path.exists("{BOARD}/go"):
            time.sleep(0.1)
        """,
    )
    torchrun = [PYTHON, "-m", "torch.distributed.run", "train.py"]
    user.detach(*ON, "--name", "r", "--nodes", "2", "--gpus", "1", "--attempts", "2", *torchrun)
    user.wait_for_log("r", "[node 1] total 3 in attempt 1")

    said = user.run("exec", "r", "--worker", "all", "--", *bash("echo $OFFSITE_NODE_RANK $OFFSITE_POD")).check().stdout
    hosts = user.show("r")["hosts"]
    assert sorted(said.splitlines()) == [f"[{rank}] {rank} {pod}" for rank, pod in enumerate(hosts)]
    forward = user.spawn("forward", "r", "8000").wait_for("http://")
    fetch = f"import urllib.request; print(urllib.request.urlopen('{forward.stdout.strip()}/train.py').read())"
    assert "all_reduce" in user.python(fetch).check().stdout
    forward.interrupt()

    kube.evict(hosts[1])
    user.wait_for_log("r", "[node 1] total 3 in attempt 2")
    lab.open_gate()
    user.run("wait", "r").check()
    assert user.run("exec", "r", "--", "ls", "train.py").check().stdout == "train.py\n"


def test_a_sweep_keeps_to_parallel_and_what_needs_it_holds_no_gpu_and_needs_no_laptop(user, kube, lab):
    trial = bash(f"echo {{{{x}}}} >>{BOARD}/started", gate(), "echo {{x}} >outputs/x")
    user.run(
        "run", "-d", *ON, "--name", "s", "--grid", "x=1,2,3,4,5", "--gpus", "0.5", "--parallel", "4", *trial
    ).check()
    wait_until(lambda: (lab.board / "started").exists() and len((lab.board / "started").read_text().split()) == 4)
    after = bash(f"cat x >{BOARD}/got")
    user.detach(*ON, "--name", "after", "--gpus", "1", "--needs", "s", "--input", "x=s/04:outputs/x", *after)

    kube.forget_calls()
    runs = user.json("ps")
    assert [run["state"] for run in runs] == [*["running"] * 4, "queued", "queued"]
    assert len(kube.calls("jobs,pods")) == 2  # the access pod, and then all the runs
    assert len({run["hosts"][0] for run in runs[:4]}) == 2
    wait_until(lambda: [pod for pod in live_pods(kube) if "anti-affinity" in json.dumps(pod["status"])])
    user.close()
    lab.open_gate()

    wait_until(lambda: (lab.board / "got").exists() and (lab.board / "got").read_text() == "5\n")
    user.run("wait", "after").check()


def test_a_run_waits_for_one_on_another_host_with_no_pod(user, kube, host, lab):
    user.detach("--on", host.name, "--name", "pre", *bash(gate(), "echo weights >outputs/w"))
    user.detach(*ON, "--name", "fine", "--gpus", "1", "--input", "w=pre:outputs/w", "cat", "w")
    assert kube.pods(JOB_PODS) == [] and user.show("fine")["reason"] == "waiting_for_runs"
    lab.open_gate()
    user.run("wait", "fine").check()
    assert user.run("logs", "fine").stdout == "weights\n"


def test_a_follower_outlasts_its_access_pod_and_a_lost_reply_makes_no_second_job(user, kube, lab):
    kube.intercept(
        """
        case $* in *create*--filename=-) "$real" "$@" >/dev/null; echo "connection reset by peer" >&2; exit 1 ;; esac
        exec "$real" "$@"
        """
    )
    follower = user.spawn("run", *ON, "--name", "r", *held()).wait_for("ready")
    assert len(kube.jobs(JOB_PODS)) == 1
    kube.evict(kube.pods("offsite/role=access")[0])
    follower.wait_for("Connected again")
    lab.open_gate()
    assert follower.wait().check().stdout == "ready\n"
