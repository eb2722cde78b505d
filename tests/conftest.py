import pytest

pytest.register_assert_rewrite("lab")
pytest_plugins = ["lab.fixtures", "lab.google.fixtures", "lab.pbs", "lab.rented", "backends.fixtures"]
