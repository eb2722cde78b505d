"""The random fault test, with pods that are evicted and nodes that are cut off."""

import shutil

import pytest
from faults.test_chaos import PER_SEED, SEEDS, play
from lab import BOARD
from lab.chaos import SECRET, TRIPWIRE, Chaos

FAULTS = ("die", "kill_all", "cut_link", "kill_client", "evict", "evict", "cut_node")


class PodChaos(Chaos):
    def __init__(self, kube, lab, client, host, seed, chain):
        super().__init__(lab, client, [host], ["kube", "kube", host.name], seed, FAULTS, chain=chain)
        self.kube = kube
        shutil.copy(TRIPWIRE, lab.board)
        wrapper = lab.board / "python3"
        wrapper.write_text(f'#!/bin/sh\nTRIPWIRE=$0 exec /usr/bin/python3 -IS {BOARD}/tripwire.py "$@"\n')
        wrapper.chmod(0o755)
        path = f"{{name: PATH, value: '{BOARD}:/usr/local/bin:/usr/bin:/bin'}}"
        client.write("~/pod.yaml", f"spec: {{containers: [{{name: main, env: [{path}]}}]}}")
        client.configure('pod = "~/pod.yaml"')

    def _harm(self, fault, process):
        is_in_pod = self._hit().startswith("offsite-")
        if fault == "evict":
            for pod in self.kube.pods():
                if pod["status"]["phase"] == "Running" and self.random.random() < 0.7:
                    self.kube.admin("delete", "pod", pod["metadata"]["name"], "--wait=false", "--ignore-not-found")
        elif fault == "cut_node":
            node = self.random.choice(self.kube.nodes)
            self.kube.cut(node)
            (self.trip / "armed").unlink()
            self.client.run("ps")
            self.kube.heal(node)
        elif fault == "kill_all" and is_in_pod:
            self.kube.kill("tripwire.py")
        elif fault == "cut_link" and is_in_pod:
            machine = self.client.machine
            machine.signal([each.pid for each in machine.processes() if " exec --stdin " in each.command])
        else:
            super()._harm(fault, process)

    def _holds_nothing(self):
        running = [pod for pod in self.kube.pods("offsite/role=job") if pod["status"]["phase"] == "Running"]
        return len(running) <= (not self.runs["a"]["ended"]) and super()._holds_nothing()

    def _check_nothing_is_left(self):
        super()._check_nothing_is_left()
        assert not self.kube.files_holding(SECRET), self.story()
        # A pod that replaces an evicted one comes after a pause, and finds that its run has ended.
        self.client.run("clean").check()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", SEEDS[::5])
def test_no_fault_breaks_a_promise_on_kubernetes(user, kube, lab, seed):
    play(PodChaos(kube, lab, user, lab.add_host("lone", gpus=2), seed, chain=seed % 2), PER_SEED // 2)
