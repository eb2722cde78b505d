"""Real servers on a Slurm node, reached over HTTP from a laptop that can only log in to the login node."""

import json

from lab import PYTHON, VENV, bash, gate, wait_until

FETCH = """
    import sys, urllib.error, urllib.request
    try:
        print(urllib.request.urlopen({url!r}, timeout=60).read().decode())
    except urllib.error.HTTPError as error:
        print(error.code)
"""
CROWD = """
    import concurrent.futures, socket, urllib.request
    stalled = socket.create_connection(("127.0.0.1", {port}))
    stalled.sendall(b"GET /endless HTTP/1.0\\r\\n\\r\\n")
    stalled.recv(1)
    fetch = lambda _: urllib.request.urlopen("http://127.0.0.1:{port}/noise", timeout=60).read()
    print(set(concurrent.futures.ThreadPoolExecutor(4).map(fetch, range(12))) == {{open("noise", "rb").read()}})
"""
NOTEBOOK_CELL = """
    import json, urllib.request, websocket
    base, token = {url!r}.split("/lab?")
    kernel = json.load(urllib.request.urlopen(f"{{base}}/api/kernels?{{token}}", b"{{}}"))["id"]
    line = websocket.create_connection(f"ws{{base[4:]}}/api/kernels/{{kernel}}/channels?{{token}}", timeout=60)
    header = dict(msg_id="1", msg_type="execute_request", session="1", username="", version="5.3")
    content = dict(code={code!r}, silent=False)
    line.send(json.dumps(dict(header=header, parent_header={{}}, metadata={{}}, channel="shell", content=content)))
    while (reply := json.loads(line.recv()))["msg_type"] != "stream":
        pass
    print(reply["content"]["text"])
"""
TRAINER = """
    import os, subprocess, sys
    from tensorboard.summary import Writer
    writer = Writer(os.environ["OFFSITE_OUTPUT_DIR"] + "/tb")
    for step, pause in enumerate(sys.argv[1:]):
        writer.add_scalar("loss", 8 / 2**step, step)
        writer.flush()
        print("wrote", step)
        subprocess.run(["bash", "-c", pause])
    writer.close()
"""


def fetch(client, url):
    return client.python(FETCH.format(url=url)).check().stdout.strip()


def url_from(process):
    process.wait_for("Ctrl-C closes")  # on stderr, which another thread collects
    return wait_until(lambda: process.stdout.endswith("\n") and process.stdout.strip(), "the address")


def open_ports(machine):
    """What listens on an address that another machine could reach."""
    rows = [row.split() for row in machine.sh("cat /proc/net/tcp /proc/net/tcp6").stdout.splitlines()]
    return {row[1] for row in rows if row[3] == "0A" and not row[1].startswith("0100007F")}


def test_forward_reaches_a_nodes_loopback_and_a_stalled_reader_holds_up_nobody(lab, client, slurm, slurm_site):
    client.write("noise", bytes(range(256)) * 2000)
    server = "python3 -m http.server 8000 --bind 127.0.0.1 &"
    slurm_site.detach("--name", "web", *bash("truncate -s 10G endless", "echo ready", gate("serve"), server, gate()))
    client.wait_for_log("web", "ready")

    first = client.spawn("forward", "web", "8000")
    assert url_from(first) == "http://127.0.0.1:8000" and not open_ports(client.machine)
    assert client.python(FETCH.format(url="http://127.0.0.1:8000")).status
    first.wait_for("Nothing listens on port 8000")
    client.run("forward", "web", "8000", "--port", "8000").refused(2, "port 8000 cannot be used")
    second = client.spawn("forward", "web", "8000")
    port = url_from(second).rpartition(":")[2]
    lab.open_gate("serve")
    client.wait_for_log("web", "Serving HTTP")

    assert port != "8000" and client.python(CROWD.format(port=port)).check().stdout == "True\n"
    first.interrupt()
    first.wait().check()
    lab.open_gate("go")
    assert "web has ended" in second.wait().check().stderr


def test_jupyter_in_a_new_allocation_needs_its_token_and_runs_cells_on_the_node(client, slurm, slurm_site):
    client.write("offsite.toml", f'[jobs.train]\ncommand = "false"\nvenv = "{VENV}"\ngpus = 1\nenv.MUJOCO_GL = "egl"')
    slurm.login.write("~/.jupyter/jupyter_server_config.py", "c.ServerApp.token = ''\nc.ServerApp.ip = '0.0.0.0'")
    machines = [client.machine, *slurm.nodes]
    before = [open_ports(machine) for machine in machines]

    jupyter = client.spawn("jupyter", "--on", "cluster", "train")
    url = url_from(jupyter)
    base, token = url.split("/lab?token=")
    assert "JupyterLab" in fetch(client, url) and fetch(client, f"{base}/api/contents") == "403"
    code = "!touch made; echo $(uname -n | cut -c -4) $MUJOCO_GL $CUDA_VISIBLE_DEVICES"
    assert client.python(NOTEBOOK_CELL.format(url=url, code=code)).check().stdout.strip() == "node egl 0"
    assert [open_ports(machine) for machine in machines] == before
    assert not [each for at in [*machines, slurm.login] for each in at.processes() if token in each.command]
    (run,) = client.json("ps")

    client.run("jupyter", run["name"], "--install-kernel").check()
    (kernel,) = slurm.login.path("~/.local/share/jupyter/kernels").iterdir()
    settings = json.loads((kernel / "kernel.json").read_text())
    assert kernel.name.startswith("project_") and settings["argv"][0].startswith(str(VENV))
    assert settings["env"]["MUJOCO_GL"] == "egl" and "OFFSITE_HOLD_SECONDS" not in settings["env"]

    jupyter.interrupt()
    jupyter.wait().check()
    assert client.result(run["name"], "made") == "" and not slurm.login.files_holding(token)
    wait_until(lambda: not slurm.jobs(), slurm.jobs)


def test_a_missing_jupyter_and_missing_events_are_explained(client, host):
    client.run("jupyter", "--on", "gpu-1", "--name", "bare").refused(
        125, "No module named 'jupyterlab'", "requirements"
    )
    assert client.show("bare")["ended"]
    client.run("tensorboard", "bare").refused(125, "no TensorBoard event files in bare")


def test_tensorboard_compares_an_ended_run_with_a_live_one_on_another_target(lab, client, host, slurm_site):
    client.write("train.py", TRAINER)
    slurm_site.detach("--name", "live", PYTHON, "train.py", gate(), gate("never"))
    client.run("run", "--on", "gpu-1", "--name", "ended", PYTHON, "train.py", ":", ":", ":").check()
    client.wait_for_log("live", "wrote 0")
    board = client.spawn("tensorboard", "live", "ended", env={"TMPDIR": str(client.home)})
    url = url_from(board)

    def losses(run):
        points = json.loads(fetch(client, f"{url}/data/plugin/scalars/scalars?tag=loss&run={run}/outputs/tb"))
        return isinstance(points, list) and [value for _, _, value in points]

    wait_until(lambda: losses("ended") == [8, 4, 2] and losses("live") == [8], "both curves")
    lab.open_gate("go")
    wait_until(lambda: losses("live") == [8, 4], "the curve to grow")
    assert not open_ports(client.machine) and list(client.home.glob("offsite-events-*"))

    board.kill()
    wait_until(lambda: not any("tensorboard" in each.command for each in client.machine.processes()), "it to go")
    assert not list(client.home.glob("offsite-events-*"))
    client.run("stop", "live").check()
