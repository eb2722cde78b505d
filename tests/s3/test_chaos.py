"""The random fault test, with an archive in S3 that comes and goes. FAULTS and SEED are as in faults/test_chaos.py."""

import pytest
from faults.test_chaos import PER_SEED, SEEDS, play
from lab import wait_until
from lab.chaos import Chaos
from lab.minio import SECRET


class StoreChaos(Chaos):
    """An outage begins at some step of an action, and lasts until all is quiet again."""

    def __init__(self, minio, *arguments):
        super().__init__(*arguments, faults=("outage", "outage", "die", "kill_all", "reboot", "kill_client"))
        self.minio = minio

    def _harm(self, fault, process):
        if fault != "outage":
            super()._harm(fault, process)
            return
        self.minio.cut_off(*self.hosts)
        (self.trip / "armed").unlink()
        # An attempt's end would wait minutes for the store.
        waits = "Its last copy waits"
        wait_until(lambda: not process.running or any(self._notes_hold(host, waits) for host in self.hosts), self.story)
        self.minio.reconnect(*self.hosts)

    def _notes_hold(self, host, text):
        notes = host.path("~/.offsite/projects/project/runs").glob("*/attempts/*/notes")
        return any(text in file.read_text() and not file.with_name("end.json").exists() for file in notes)

    def _check_results(self, run, pulled):
        super()._check_results(run, pulled)
        stored = {
            name: self.minio.read(f"{run['name']}/outputs/{name}")
            for name in self.minio.names(run["name"] + "/outputs/")
        }
        assert stored == {file.name: file.read_bytes() for file in (pulled / "outputs").iterdir()}, self.story()
        assert self.minio.manifest(run)["complete"], self.story()

    def _check_nothing_is_left(self):
        super()._check_nothing_is_left()
        assert not any(host.files_holding(SECRET) for host in self.hosts), self.story()


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_no_fault_breaks_a_promise_with_a_store_that_goes_away(lab, client, minio, seed):
    hosts = [lab.add_host(name, gpus=2) for name in ("east", "west")]
    client.configure(f"[targets.east]\n{minio.archive}\n[targets.west]\n{minio.archive}")
    play(StoreChaos(minio, lab, client, hosts, ["east", "west"], seed), PER_SEED * 2 // 3)
