"""A network disk's cache, imitated by a FUSE mount."""

import contextlib
import os

from .needs import need, need_commands
from .process import wait_until


@contextlib.contextmanager
def caching(client, host):
    """The host sees the root through a mount that remembers sizes and missing files for an hour."""
    need_commands("bindfs", "bindfs")
    need(os.path.exists("/dev/fuse"), "FUSE")
    host.sh("install -d -o alice -g alice /mnt/cached").check()
    options = "allow_other,attr_timeout=3600,entry_timeout=3600,negative_timeout=3600"
    mount = host.serve("bindfs", "-f", "-o", options, "/mnt/cached", "/mnt/cached")
    wait_until(lambda: "/mnt/cached" in host.sh("cat /proc/mounts").stdout, lambda: mount.output)
    client.configure('[targets.cluster]\nkind = "slurm"\nhost = "hpc"\nroot = "/mnt/cached/offsite"')
    yield
    host.sh("umount --lazy /mnt/cached").check()
    mount.kill()
