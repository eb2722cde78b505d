"""A store that owes nothing to Google: other checksums, other versions, and the same limit on names."""

import hashlib
import uuid
from pathlib import Path

from offsite.shared.stores.base import Blob, ObjectRefused, Store


class MemoryStore(Store):
    url = "memory://store"

    def __init__(self):
        self._objects = {}

    def list(self, prefix):
        return {name[len(prefix) :]: blob for name, (blob, _) in self._objects.items() if name.startswith(prefix)}

    def read(self, name):
        return self._objects[name][1] if name in self._objects else None

    def write(self, name, data):
        self._objects[name] = Blob(len(data), hashlib.sha256(data).hexdigest(), uuid.uuid4().hex), data

    def write_if(self, name, data, version):
        if version == (self._objects[name][0].version if name in self._objects else None):
            self.write(name, data)

    def upload(self, name, path, only_grows=False):
        if len(name) > 1024:
            raise ObjectRefused("The name is not valid.")
        self.write(name, Path(path).read_bytes())
        return True

    def download(self, name, path, blob):
        assert hashlib.sha256(self.read(name)).hexdigest() == blob.checksum
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(self.read(name))

    def delete(self, name):
        self._objects.pop(name, None)
