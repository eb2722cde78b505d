"""The random fault test, with pods that are evicted and nodes that are cut off."""

from lab import BOARD
from lab.chaos.plan import seeds
from lab.chaos.user import Chaos
from lab.chaos.witness import SECRET

FAULTS = ("die", "die_in_write", "kill_all", "cut_link", "kill_client", "evict", "evict", "cut_node")


class PodChaos(Chaos):
    settles_within = 240  # a launch whose access pod has gone is given up only after a lease of two minutes

    def __init__(self, kube, lab, client, host, seed, chain):
        super().__init__(lab, client, [host], ["kube", "kube", host.name], seed, FAULTS, chain=chain)
        self.kube = kube
        wrapper = lab.board / "python3"
        wrapper.write_text(self.trap.wrapper())
        wrapper.chmod(0o755)
        path = f"{{name: PATH, value: '{BOARD}:/usr/local/bin:/usr/bin:/bin'}}"
        client.write("~/pod.yaml", f"spec: {{containers: [{{name: main, env: [{path}]}}]}}")
        client.configure('pod = "~/pod.yaml"')

    def evict(self, command):
        running = [pod["metadata"]["name"] for pod in self.kube.pods() if pod["status"]["phase"] == "Running"]
        chosen = [name for name in running if self.random.random() < 0.7]
        for name in chosen:
            self.kube.admin("delete", "pod", name, "--wait=false", "--ignore-not-found")
        return bool(chosen)

    def cut_node(self, command):
        node = self.random.choice(self.kube.nodes)
        self.kube.cut(node)
        self.trap.disarm()
        self.laptop.run("ps")
        self.kube.heal(node)
        return True

    def kill_all(self, command):
        if not self.trap.hit.startswith("offsite-"):
            return super().kill_all(command)
        self.kube.kill("tripwire.py")
        return True

    def cut_link(self, command):
        if not self.trap.hit.startswith("offsite-"):
            return super().cut_link(command)
        links = [each.pid for each in self.client.machine.processes() if " exec --stdin " in each.command]
        self.client.machine.signal(links)
        return bool(links)

    def _list_runs(self):
        """A new command each time, which also gives an agent in a pod the time to finish a killed client's request."""
        return self.client.json("ps", "--all")

    def _jobs_started(self):
        return sum(pod["status"]["phase"] == "Running" for pod in self.kube.pods("offsite/role=job"))

    def _check_nothing_is_left(self):
        super()._check_nothing_is_left()
        assert not self.kube.files_holding(SECRET), self.story()
        # A pod that replaces an evicted one comes after a pause, and finds that its run has ended.
        self.client.run("clean").check()


@seeds("Kubernetes")
def test_no_fault_breaks_a_promise_on_kubernetes(user, kube, lab, play, seed):
    play(PodChaos(kube, lab, user, lab.add_host("lone", gpus=2), seed, chain=seed % 2))
