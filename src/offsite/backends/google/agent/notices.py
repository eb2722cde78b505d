"""Where no bucket has them, the records and the ends of the logs stay readable as a guest attribute of the VM."""

import base64
import json
import time
import zlib
from typing import List, Tuple

from offsite.shared.errors import OffsiteError
from offsite.shared.stores.backups import Manifest
from offsite.shared.tree.source import Source

from . import deadline

NAMESPACE, KEY = "offsite", "runs"
MOST_BYTES = 2**18
LOG_TAIL = 2**14
LOG_IS_CUT = "[offsite: the VM is stopped, so this is only the end of the log; `offsite pull` fetches the rest]\n"
PAUSES = (1.0, 4.0, 12.0)  # after the first query of a minute, the second, and each further one


class RateLimit:
    """Google allows ten queries a minute for one VM's guest attributes. The client and the VM share them."""

    def __init__(self) -> None:
        self._times: List[float] = []

    def is_due(self) -> bool:
        now = time.monotonic()
        self._times = [at for at in self._times if now - at < 60]
        return not self._times or now - self._times[-1] >= PAUSES[min(len(self._times), len(PAUSES)) - 1]

    def count(self) -> None:
        self._times.append(time.monotonic())


def post_notices(backups: List[Tuple[Manifest, Source]]) -> None:
    for tail in (LOG_TAIL, 0):
        text = base64.b64encode(zlib.compress(json.dumps([_with_logs(*backup, tail) for backup in backups]).encode()))
        if len(text) <= MOST_BYTES:
            deadline.metadata(f"instance/guest-attributes/{NAMESPACE}/{KEY}", text)
            return
    raise OffsiteError("The records are too large for a guest attribute.")


def read_notices(text: str) -> List[Manifest]:
    return list(json.loads(zlib.decompressobj().decompress(base64.b64decode(text), 2**26)))


def _with_logs(manifest: Manifest, source: Source, tail: int) -> Manifest:
    texts = dict(manifest["records"])
    for path, entry in source.entries.items():
        with open(source.locate(path), "rb") as log:
            log.seek(max(0, entry.size - tail))
            texts[path.partition("/")[2]] = LOG_IS_CUT * (entry.size > tail) + log.read(tail).decode(errors="replace")
    return {**manifest, "records": texts, "files": []}
