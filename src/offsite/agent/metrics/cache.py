"""What has been read of a run's metrics, kept beside its records so that nothing is read twice.

Each file is a checksum and then lines of JSON. One that is damaged, outdated or cannot be written costs only time.
"""

import contextlib
import json
import os
import zlib
from typing import List

from offsite.shared import files
from offsite.shared.metrics.answers import Readings
from offsite.shared.metrics.run_metrics import RunMetrics, readings_of
from offsite.shared.metrics.series import Series
from offsite.shared.metrics.sources import Source
from offsite.shared.records.run_folder import Attempt

from .sources import files_of, logs_of

FOLDER = ".metrics"  # the dot keeps it out of a bucket, also with the agent of release 0.1
VERSION = 3  # raise it when the readers or `Series` change


class CachedMetrics(RunMetrics):
    def __init__(self, latest: Attempt) -> None:
        super().__init__(latest.spec, latest.number, files_of(latest), logs_of(latest, latest.end() is not None))
        self._folder = latest.run.path + os.sep + FOLDER

    def names(self) -> List[str]:
        subject, stamp = files.json_bytes([VERSION]), files.json_bytes(self.files + self.logs)
        stored = self._load(subject)
        names: List[str] = json.loads(stored[1].decode()) if stored and stored[0] == stamp else super().names()
        if stored[:1] != [stamp]:
            self._store(subject, [stamp, files.json_bytes(names)])
        return names

    def read_from(self, sources: List[Source], name: str, points: int, deadline: float) -> Readings:
        if not sources:
            return super().read_from(sources, name, points, deadline)
        subject, stamp = files.json_bytes([VERSION, name, sources[0].is_log]), files.json_bytes(sources)
        stored, series = self._load(subject), Series(name, self.attempts)
        is_current = bool(stored) and stored[0] == stamp
        if is_current and not points:  # the usual case, in which the long last line is not even parsed
            return {"summary": json.loads(stored[1].decode()), "curve": None}
        state = json.loads(stored[2].decode()) if stored else None
        if state and (is_current or state["attempts"] == self.attempts):
            vars(series).update(state)
        if not is_current:
            series = series.updated(sources, deadline)
            lines = [series.summary(), vars(series)]
            self._store(subject, [stamp if series.is_complete else b"null\n", *map(files.json_bytes, lines)])
        return readings_of(series, points)

    def _path(self, subject: bytes) -> str:
        return f"{self._folder}{os.sep}{zlib.crc32(subject):08x}"

    def _load(self, subject: bytes) -> List[bytes]:
        checksum, _, content = files.bytes_or_empty(self._path(subject)).partition(b"\n")
        is_sound = checksum == b"%d" % zlib.crc32(content) and content.startswith(subject)
        return content.splitlines(keepends=True)[1:] if is_sound else []

    def _store(self, subject: bytes, lines: List[bytes]) -> None:
        content = b"".join([subject, *lines])
        with contextlib.suppress(OSError):
            if not os.path.isdir(self._folder):
                os.mkdir(self._folder, 0o700)  # never its parent, which `rm` may just have taken away
            files.replace_bytes(self._path(subject), b"%d\n" % zlib.crc32(content) + content, sync=False)
