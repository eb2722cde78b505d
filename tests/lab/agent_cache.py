"""The agent as an earlier command leaves it on a host. Installing it for each test is a sixth of the suite's time."""

import os
import shutil
import subprocess

from offsite.agent import boot
from offsite.channel.bundle import Bundle

from .needs import IS_ROOT, SYSTEM_PATH


class AgentCache:
    def __init__(self, root, uid):
        self._root, self._uid = root, uid
        bundle = Bundle()
        folder = root / "agent" / bundle.hash
        boot.install(str(folder), {name: source.decode() for name, source in bundle.sources.items()})
        python = shutil.which("python3", path=SYSTEM_PATH)
        subprocess.run([python, "-ISm", "compileall", "-q", folder], check=True, umask=0o077)
        if IS_ROOT:
            subprocess.run(["chown", "-R", f"{uid}:{uid}", root], check=True)

    def link_into(self, home):
        for folder, _, names in os.walk(self._root):
            copy = f"{home}/.offsite{folder.removeprefix(str(self._root))}"
            os.mkdir(copy, 0o700)
            if IS_ROOT:
                os.chown(copy, self._uid, self._uid)
            for name in names:
                os.link(f"{folder}/{name}", f"{copy}/{name}")
