"""This machine, and hosts that are reached by ssh and have no scheduler."""

from offsite.config.backends import Backend

SSH = Backend("ssh", supports=frozenset({"gpu_claims", "tmux", "several_nodes"}))
LOCAL = SSH._replace(kind="local", takes_hosts=False)
