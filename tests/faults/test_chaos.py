"""Seeded random use of single machines under faults. lab/chaos/plan.py says how to ask for more."""

from lab.chaos.plan import seeds
from lab.chaos.sweeps import SweepChaos
from lab.chaos.tripwire import OWN
from lab.chaos.user import FAULTS, Chaos
from lab.rented import rent

ON_OWN_DISKS = (*FAULTS, "power_cut", "die", "die_in_write")


@seeds("ssh, shares", "ssh, chain")
def test_no_fault_breaks_a_promise_on_plain_hosts(lab, client, play, variant, seed):
    hosts = [lab.add_host(name, gpus=2) for name in ("east", "west")]
    client.configure('[targets.east]\narchive = "~/archive"\n[targets.west]')
    if seed % 3 == 0:  # not with each, since a spare agent that no command takes costs time
        client.env["OFFSITE_KEEP_CHANNEL"] = None
    options = {"shares": "shares" in variant, "chain": "chain" in variant}
    play(Chaos(lab, client, hosts, ["east", "west"], seed, ON_OWN_DISKS, **options))


@seeds("ssh, pruned sweep, separate disks", "ssh, pruned sweep, one disk")
def test_no_fault_breaks_a_promise_of_a_pruned_sweep_on_a_pool(lab, client, play, variant, seed):
    hosts = [lab.add_host(name, gpus=1, shared_home="one disk" in variant) for name in ("east", "west")]
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["east", "west"]')
    play(SweepChaos(lab, client, hosts, ["lab"], seed, FAULTS if "one disk" in variant else ON_OWN_DISKS))


@seeds("local")
def test_no_fault_breaks_a_promise_on_the_laptop_itself(lab, client, play, seed):
    client.machine.gpus.set(2)
    client.configure('[targets.local]\npython = "/usr/local/bin/python3"\n[targets.lone]')
    faults = (*OWN, "kill_all", "kill_client")
    chaos = Chaos(lab, client, [lab.add_host("lone", gpus=2)], ["local"] * 3 + ["lone"], seed, faults, shares=True)
    chaos.trap.install(client.machine)
    play(chaos)


class RentedChaos(Chaos):
    """The first host is a Rental, and its reboot is a stop and a start."""

    def _host_hit(self):
        return self.hosts[0] if self.trap.hit.startswith(self.hosts[0].hostname) else super()._host_hit()


@seeds("rented container")
def test_no_fault_breaks_a_promise_in_a_container(lab, client, play, seed):
    counted = {"/opt/conda/bin/python3": '#!/bin/sh\nexec /usr/local/bin/python3 "$@"\n'}
    hosts = [rent(lab, python="system", image_files=counted), lab.add_host("lone", gpus=2)]
    faults = ("reboot", "reboot", "reboot", "die", "die_in_write", "kill_all", "cut_link", "kill_client")
    play(RentedChaos(lab, client, hosts, ["pod", "pod", "lone"], seed, faults))
