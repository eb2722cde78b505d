"""The files through which clients and the caretaker talk. A restart begins with a clean set."""

import os
import time

from offsite.shared import files, host, processes


class MonitorFiles:
    def __init__(self, root: str) -> None:
        self.folder = os.path.join(root, "cloud", host.boot())
        self.orders, self.caretaker, self.checked = self._at("orders"), self._at("caretaker"), self._at("checked")
        self.holds, self.visits = self._at("holds"), self._at("visits")  # folders, with a file for each session
        self.closing, self.closed = self._at("closing"), self._at("closed")  # before and after the last save
        self.asked, self.saved = self._at("asked"), self._at("saved")

    def _at(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def sign(self, book: str) -> None:
        files.make_private_folder(book)
        files.replace_json(os.path.join(book, str(os.getpid())), dict(processes.identify(), at=time.time()), False)

    def is_signed(self, book: str, within: float) -> bool:
        """By a session that is still there."""
        found = (files.read_cache(os.path.join(book, name)) for name in files.list_folder(book))
        return any(line and time.time() - line["at"] < within and processes.is_alive(line) for line in found)

    def is_tended(self) -> bool:
        identity = files.read_cache(self.caretaker)
        return bool(identity and processes.is_alive(identity))
