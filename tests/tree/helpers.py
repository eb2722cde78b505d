import os
import shutil
import time

import msgspec

from offsite.agent.results import listing
from offsite.agent.runs.spec import with_paths
from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.config.keys import Job, Target
from offsite.operations.inputs.snapshot import send_snapshot, take_snapshot
from offsite.shared.records.defaults import load_spec
from offsite.shared.tree import snapshots as code


def write(folder, files):
    for path, content in files.items():
        file = folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())


def contents(folder):
    """Every file's bytes and every link's target, but for the record that a pull leaves."""
    return {
        file.relative_to(folder).as_posix(): os.readlink(file) if file.is_symlink() else file.read_bytes()
        for file in folder.rglob("*")
        if (file.is_symlink() or file.is_file()) and ".offsite" not in file.relative_to(folder).parts
    }


class Run:
    def __init__(self, folder, channel, run_id="r1", **keys):
        self.source, self.state = folder / "project", str(folder / run_id)
        self.channel, self.notices = channel, []
        os.mkdir(self.state)
        target = Target(name="t", kind="local", archive=keys.pop("archive", None))
        draft = {"id": run_id, "name": "otter", "project": "p", "rank": 0, "vars": {}, "subfolder": "", "data": {}}
        draft |= {"job": msgspec.to_builtins(Job(**keys)), "target": msgspec.to_builtins(target), "snapshot": None}
        self.spec = load_spec(with_paths(draft, str(folder / "root"), None) | {"run_created": time.time()})
        self.work = folder / self.spec["work"]

    def start(self, files=None):
        if files:
            shutil.rmtree(self.source, ignore_errors=True)
            write(self.source, files)
            snapshot = take_snapshot(self.source, ref=None, limit=2**30, leave_out=[], extra={})
            send_snapshot(self.channel, snapshot, self.spec["store"], [], Reporter())
            self.channel.call(requests.status.hello())
            self.spec["snapshot"] = snapshot.id
        code.lay_out(self.spec["store"], self.spec["snapshot"], self.spec["work"], self.state, self.notices.append)
        listing.restore(self.spec, self.state, self.notices.append)
        return self

    def results(self):
        return sorted(listing.list_results(self.spec, self.state).entries)
