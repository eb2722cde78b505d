"""Which installer a dependency file gets. A class's name is part of its builds' cache keys."""

from offsite.agent.environments.builder import EnvironmentBuilder
from offsite.shared.dependencies import manifests
from offsite.shared.dependencies.tools import tool_in

from .base import Installer
from .conda import Conda
from .pip import Pip
from .pixi import Pixi
from .poetry import Poetry
from .uv import UvProject

INSTALLERS = {"pip": Pip, "uv": UvProject, "poetry": Poetry, "pixi": Pixi, "conda": Conda}


def installer_for(builder: EnvironmentBuilder, path: str) -> Installer:
    try:
        builder.project.text(path)
        tool = manifests.tool_for(builder.project, manifests.join(path), tool_in(builder.spec["command"]))
        return INSTALLERS[tool](builder, path)
    except manifests.WRONG_SHAPE as error:
        raise manifests.unreadable(path, error) from None
