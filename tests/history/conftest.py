from environments.conftest import bare, index

__all__ = ["bare", "index"]
