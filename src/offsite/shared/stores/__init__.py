"""Object stores, and how a run's backup is laid out in one.

A store in STORES serves every kind of target, with keys that the client supplies. Its package has two modules:
  login        on the client: `Login(url, endpoint, timeout)`, a base.StoreLogin
  agent.store  on both sides: `STORE(access, timeout, writer)`, a base.Store
"""

from typing import Optional

STORES = {"s3": "offsite.backends.s3"}


def package_of(archive: Optional[str]) -> Optional[str]:
    """None for a folder, and for a cloud's own bucket, which its machines reach by their own rights."""
    scheme, is_url, _ = (archive or "").partition("://")
    return STORES.get(scheme.lower()) if is_url else None
