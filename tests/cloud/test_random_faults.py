"""The random fault test, on VMs that are made for each launch and taken away."""

from lab import wait_until
from lab.chaos.plan import seeds
from lab.chaos.user import Chaos, wait_briefly
from lab.chaos.witness import SECRET
from lab.google import ARCHIVE
from lab.google.server import Hangup, Refusal

FAULTS = ("kill_client", "cut_link", "die", "api_error", "lost_reply", "preempt")


class CloudChaos(Chaos):
    def __init__(self, cloud, lab, client, seed):
        super().__init__(lab, client, [lab.add_host("lone", gpus=2)], ["vm", "vm", "vm", "lone"], seed, FAULTS)
        self.cloud = cloud
        cloud.on_boot = lambda guest: self.trap.install(guest.host)

    def api_error(self, command):
        status, reason = self.random.choice([(500, "backendError"), (503, "backendError"), (429, "rateLimitExceeded")])
        return self._spoil_request(self.cloud.before, Refusal(status, reason, "made-up failure"))

    def lost_reply(self, command):
        return self._spoil_request(self.cloud.after, Hangup())

    def _spoil_request(self, hook, error):
        """The next that Google gets, from the client or from a machine."""
        errors = [error]

        def spoil(_):
            if errors:
                raise errors.pop()

        hook("", spoil)
        self.trap.disarm()
        wait_briefly(lambda: not errors, 2)
        has_fired = not errors
        errors.clear()
        return has_fired

    def preempt(self, command):
        if not self._billing():
            return False
        name = self.random.choice(self._billing())
        self.trap.disarm()
        self.cloud.preempt(name)
        return True

    def _billing(self):
        return sorted(name for name, state in self.cloud.machines().items() if state != "TERMINATED")

    def _list_runs(self):
        return self.laptop.run("ps", "--all", "--json").check().json()

    def check(self):
        """A machine bills only for a live run. After a fault that may take `clean`, and Google has a deadline."""
        for instance in list(self.cloud.compute.instances.values()):
            assert "maxRunDuration" in instance["scheduling"], self.story()
        super().check()

        def idle():
            return set(self._billing()) - {run["host"] for run in self.runs.values() if not run["ended"]}

        if self.trap.hit and not wait_briefly(lambda: not idle(), 2):
            self.history.append(f"  clean: {self.laptop.run('clean', '--on', 'vm').check().output!r}")
            super().check()
        wait_until(lambda: not idle(), lambda: f"{idle()} to stop billing: {self.story()}")

    def _check_nothing_is_left(self):
        super()._check_nothing_is_left()
        wait_until(lambda: not self.cloud.machines(), lambda: f"{self.cloud.machines()} to go: {self.story()}")
        assert not any(SECRET.encode() in data for data in self.cloud.storage.objects.values()), self.story()


@seeds("Google Cloud stand-in")
def test_no_fault_breaks_a_promise_in_the_cloud(lab, client, cloud, play, seed):
    machine = 'kind = "gce"\nmachine_type = "g2-standard-8"\nspot = true\nlifetime = "1h"'
    client.configure(f'[targets.vm]\n{machine}\narchive = "{ARCHIVE}"\n[targets.lone]')
    play(CloudChaos(cloud, lab, client, seed))
