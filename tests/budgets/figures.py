import json

import pytest

HOUR = 3600


def set_budget(client, *lines):
    client.write("offsite.toml", "\n".join(["[budget]", *lines, ""]))


def about(hours):
    """Real runs add some seconds."""
    return pytest.approx(hours, abs=0.05)


def taken(client, key="gpu_hours"):
    usage = client.json("usage")
    return usage[key] + usage["reserved"][key]


def backdate(machine, name, start, end, attempt=1):
    """As if the attempt had run from `start` to `end` hours before it did."""
    (folder,) = machine.path("~/.offsite").glob(f"projects/*/runs/{name}/attempts/{attempt}")
    for file, hours in (("started.json", start), ("end.json", end)):
        record = json.loads((folder / file).read_text())
        (folder / file).write_text(json.dumps({**record, "at": record["at"] - hours * HOUR}))
