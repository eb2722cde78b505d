from cloud.conftest import targets
from config.conftest import configure, project

__all__ = ["configure", "project", "targets"]
