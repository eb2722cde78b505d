"""The GPUs that a machine's stand-in nvidia-smi reports."""

import uuid
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Gpu:
    """Numbers may also be nvidia-smi's words, such as "[N/A]". A process is (pid, name, MiB)."""

    name: str = "NVIDIA A100-SXM4-40GB"
    total_mib: int | str = 40960
    used_mib: int | str = 0
    utilization: int | str = 0
    processes: tuple = ()
    compute_mode: str = "Default"
    mig: str = "[N/A]"
    uuid: str = ""


class Gpus:
    def __init__(self, machine):
        self._machine = machine
        self._cards = []
        self._calls = machine.state / "nvidia-smi.calls"
        self._calls.touch()
        self._calls.chmod(0o666)
        self.repair()

    def __getitem__(self, index):
        return self._cards[index]

    def __len__(self):
        return len(self._cards)

    def set(self, cards):
        """Fit these cards, or this many. A machine has no nvidia-smi until it is given some."""
        cards = [Gpu()] * cards if isinstance(cards, int) else cards
        self._cards = [replace(card, uuid=card.uuid or self._uuid(index)) for index, card in enumerate(cards)]
        self._publish()
        if cards and not self._machine.path("/usr/local/bin/nvidia-smi").exists():
            self._machine.install("nvidia-smi", Path(__file__).with_name("nvidia-smi").read_text())

    def change(self, index, **fields):
        self._cards[index] = replace(self._cards[index], **fields)
        self._publish()

    def occupy(self, *indices, pid=4_000_000):
        """Someone who does not use offsite is training on these."""
        for index in indices:
            self.change(index, used_mib=20000, utilization=97, processes=((pid, "python", 20000),))

    def release(self, *indices):
        for index in indices:
            self.change(index, used_mib=0, utilization=0, processes=())

    def break_driver(self):
        self._write("driver", ["broken"])

    def hang(self):
        self._write("driver", ["hanging"])

    def repair(self):
        self._write("driver", ["well"])

    def calls(self):
        return self._calls.read_text().splitlines()

    def _uuid(self, index):
        return f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{index}.{self._machine.name}')}"

    def _publish(self):
        gpus = [
            f"{index}|{card.uuid}|{card.name}|{card.total_mib}|{card.used_mib}|{card.utilization}"
            f"|{card.compute_mode}|{card.mig}|550.90.07"
            for index, card in enumerate(self._cards)
        ]
        apps = [f"{card.uuid}|{pid}|{mib}|{name}" for card in self._cards for pid, name, mib in card.processes]
        self._write("gpus", gpus)
        self._write("apps", apps)

    def _write(self, name, lines):
        draft = self._machine.state / f"{name}.new"
        draft.write_text("".join(f"{line}\n" for line in lines))
        draft.rename(self._machine.state / name)
