"""A back end for the `spool` scheduler. docs/architecture.md explains it."""

from offsite.config.backends import Backend
from offsite.config.keys import Target


class SpoolTarget(Target, kw_only=True):
    spool_slots: int = 1


SPOOL = Backend(
    "spool",
    supports=frozenset(),
    target=SpoolTarget,
    descriptions={"spool_slots": "How many jobs the spool runs at once."},
    provider="offsite_spool.provider:SpoolProvider",
    agent_package="offsite_spool.agent",
)
