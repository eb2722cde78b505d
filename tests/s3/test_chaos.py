"""The random fault test, with an archive in S3 that comes and goes."""

from lab import wait_until
from lab.chaos.plan import seeds
from lab.chaos.user import Chaos
from lab.minio import SECRET

FAULTS = ("outage", "outage", "die", "die_in_write", "kill_all", "reboot", "kill_client")


class StoreChaos(Chaos):
    """An outage begins at some step of an action, and lasts until all is quiet again."""

    def __init__(self, minio, *arguments):
        super().__init__(*arguments, FAULTS)
        self.minio = minio

    def outage(self, command):
        self.minio.cut_off(*self.hosts)
        self.trap.disarm()
        # An attempt's end would wait minutes for the store.
        waits = "Its last copy waits"
        wait_until(lambda: not command.running or any(self._notes_hold(host, waits) for host in self.hosts), self.story)
        self.minio.reconnect(*self.hosts)
        return True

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


@seeds("ssh, archive in S3")
def test_no_fault_breaks_a_promise_with_a_store_that_goes_away(lab, client, minio, play, seed):
    hosts = [lab.add_host(name, gpus=2) for name in ("east", "west")]
    client.configure(f"[targets.east]\n{minio.archive}\n[targets.west]\n{minio.archive}")
    play(StoreChaos(minio, lab, client, hosts, ["east", "west"], seed))
