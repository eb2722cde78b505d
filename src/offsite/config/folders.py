"""Where offsite keeps the user's own files on this machine."""

import os
import sys
from pathlib import Path
from typing import Literal

_UNDER_HOME = {"config": ".config", "state": ".local/state", "cache": ".cache"}


def user_folder(kind: Literal["config", "state", "cache"]) -> Path:
    if sys.platform == "linux":
        # The same answer as that of platformdirs, whose import would add 10 ms to every command.
        chosen = os.environ.get(f"XDG_{kind.upper()}_HOME", "")
        return Path(chosen if os.path.isabs(chosen) else Path.home() / _UNDER_HOME[kind], "offsite")
    import platformdirs

    return Path(getattr(platformdirs, f"user_{kind}_dir")("offsite", appauthor=False))
