"""Private. Which hosts a target has. A new cloud is one module and one line here."""

import importlib

from offsite.config.keys import Target

from .provider import Provider

REGISTRY = {
    "gce": ("google.gce", "GceProvider"),
    "tpu": ("google.tpu", "TpuProvider"),
}


def provider_for(target: Target, project: str) -> Provider:
    if target.kind not in REGISTRY:
        return Provider(target, project)
    module, name = REGISTRY[target.kind]
    provider: Provider = getattr(importlib.import_module(f".{module}", __package__), name)(target, project)
    return provider
