"""The lab itself: other tests prove nothing unless it is as isolated and as strict as it claims."""

import textwrap

from lab import PYTHON, Gpu, Lab, held, wait_until
from lab.chaos.witness import claimed_gpus


def test_hosts_are_separate_machines_with_no_way_out(lab, client, pool):
    facts = "hostname; cat /proc/sys/kernel/random/boot_id; nvidia-smi --query-gpu=uuid --format=csv,noheader,nounits"
    answers = [client.sh(f"ssh {host.name} '{facts}'").check().stdout.split() for host in pool]
    assert len({word for answer in answers for word in answer}) == 12
    assert client.sh("ssh gpu-1 'touch ~/a /tmp/b' && ssh gpu-2 'ls ~/a || ls /tmp/b || which sbatch'").status == 1
    assert client.sh(f"ssh gpu-1 {PYTHON} -m pytest --version").status == 0
    for machine in [*lab.machines, lab.switch]:
        assert [line.split()[0] for line in machine.sh("ip route").stdout.splitlines()] == ["10.77.0.0/24"]


def test_stand_in_gpus_follow_the_test(host):
    host.gpus.set([Gpu("Tesla T4", 15360), Gpu()])
    host.gpus.occupy(1)
    query = "nvidia-smi --format=csv,noheader,nounits --query-"
    assert host.sh(query + "gpu=memory.used,index").stdout == "0, 0\n20000, 1\n"
    assert host.sh(query + "compute-apps=gpu_uuid").stdout.strip() == host.gpus[1].uuid
    host.gpus.break_driver()
    assert host.sh("nvidia-smi -L").status == 18


def test_power_partitions_and_jump_hosts(lab, client, host):
    inner = lab.add_host("inner", behind=host, python=None)
    assert client.sh("ssh inner 'touch kept; which python3'").status == 1
    assert "timed out" in client.sh("ssh -o ProxyJump=none -o ConnectTimeout=1 inner true").stderr
    inner.reboot()
    host.partition()
    assert "timed out" in client.sh("ssh -o ConnectTimeout=1 gpu-1 true").stderr
    host.heal()
    assert client.sh("ssh inner ls").stdout == "kept\n"
    assert inner.logins() == 2


def test_a_host_boots_while_a_peer_calls_it(client, host):
    calling = f"""
        import socket
        peer = socket.socket(type=socket.SOCK_DGRAM)
        print("calling", flush=True)
        while True:
            peer.sendto(b"", ("{host.address}", 9))
    """
    caller = client.start(PYTHON, "-c", textwrap.dedent(calling)).wait_for("calling")
    host.reboot()
    assert caller.running, caller.output
    caller.kill()
    assert client.sh("ssh gpu-1 hostname").stdout == "gpu-1\n"


def test_strays_are_found(lab, client, host):
    client.sh("ssh gpu-1 'setsid -f sleep 600 >&- 2>&-'").check()
    wait_until(lambda: any(each.command == "sleep 600" for each in host.processes()), "the forked child to be sleep")
    assert [each.command for each in lab.strays(patience=0)["gpu-1"] if each.name == "sleep"] == ["sleep 600"]
    host.kill("sleep 600")


def test_a_distant_lab_delays_packets():
    with Lab(rtt_ms=50) as lab:
        lab.add_host("far")
        answer = lab.client().python("""
            import socket, struct
            info = socket.create_connection(("far", 22)).getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 72)
            print(struct.unpack_from("I", info, 68)[0])
        """)
        assert int(answer.check().stdout) >= 50_000


def test_slurm_runs_jobs_with_gpus_and_modules(slurm, client):
    script = "#!/bin/bash -l\nmodule load CUDA\necho $CUDA_HOME $CUDA_VISIBLE_DEVICES $(srun hostname | sort)\n"
    slurm.login.write("~/job", script)
    client.sh("ssh hpc sbatch --nodes=2 --gres=gpu:2 --output=out job").check()
    wait_until(lambda: not slurm.jobs(), "the job's end")
    assert slurm.login.path("~/out").read_text() == "/opt/cuda-12.4 0,1 node1 node2\n"
    assert [call.split()[0] for call in slurm.calls()] == ["sbatch", "srun"]


def test_the_witness_of_random_faults_sees_which_gpus_are_claimed(lab, client, host):
    client.detach("--on", host.name, "--name", "r", "--gpus", "0.5", *held())
    client.wait_for_state("r", "running")
    assert claimed_gpus(host) == {"/" + host.gpus[0].uuid}
    lab.open_gate()
    client.run("wait", "r").check()
    wait_until(lambda: not claimed_gpus(host), "the claim to go")
