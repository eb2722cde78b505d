"""What the agent needs to know of a machine that a back end has made for its runs."""

import abc
import importlib
from typing import Dict, List, Optional

from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import End, TargetKeys


class CloudMachine(abc.ABC):
    @abc.abstractmethod
    def explain_termination(self, attempt: Attempt) -> Optional[End]:
        """For a supervisor that got SIGTERM: the end, if that was the machine's shutdown."""

    @abc.abstractmethod
    def registries(self, image: Optional[str], dockerfile: str, build_args: Dict[str, str]) -> List[str]:
        """The cloud's own, among those that an image's name or a Dockerfile's text draws on."""

    @abc.abstractmethod
    def log_in(self, registry: str, tool: List[str], env: Dict[str, str]) -> str:
        """Logs a container tool in, as the machine. Returns why that failed, if it did."""

    @abc.abstractmethod
    def image_hint(self, registries: List[str]) -> str:
        """What to do about an image that could not be fetched."""


def cloud_machine(target: TargetKeys) -> Optional[CloudMachine]:
    """None on any other host."""
    if not target["machine_class"]:
        return None
    module, _, name = target["machine_class"].partition(":")
    machine: CloudMachine = getattr(importlib.import_module(module), name)()
    return machine
