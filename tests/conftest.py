import pytest

pytest.register_assert_rewrite("lab")
pytest_plugins = ["lab.fixtures", "lab.google.fixtures", "lab.gridengine", "lab.kubernetes.fixtures", "lab.minio"]
pytest_plugins += ["lab.chaos.plan", "lab.pbs", "lab.rented", "backends.fixtures"]
