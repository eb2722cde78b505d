import pytest

pytest.register_assert_rewrite("lab")
pytest_plugins = ["lab.fixtures", "lab.google.fixtures", "lab.minio", "lab.pbs", "backends.fixtures"]
