import tomllib

import jsonschema


def test_init_writes_a_file_that_runs(client, pool):
    client.write("src/__init__.py", "")
    client.write("src/train.py", "print('trained')")
    client.write("jobs/train.sbatch", "#!/bin/sh\n#SBATCH --gres=gpu:2 --time=90 -p long\necho batch\n")
    client.write(".gitignore", "data/\n")
    client.write("data/big.bin", "x")
    client.write("~/.ssh/extra", "Host github.com\nHost uni-login\n  HostName 127.0.0.1\n")
    assert "offsite run train" in client.run("init").check().stderr
    text = (client.project / "offsite.toml").read_text()
    cluster = {"kind": "slurm", "host": "uni-login", "gpus": 2, "time": "01:30:00", "partition": "long"}
    assert tomllib.loads(text) == {
        "jobs": {
            "train": {"command": "python3 -m src.train"},
            "train-batch": {"command": ["./jobs/train.sbatch"], "on": "hpc"},
        },
        "targets": {"hpc": cluster, "lab": {"kind": "ssh", "hosts": ["gpu-*"]}},
    }
    assert '# data = ["data"]' in text
    jsonschema.validate(tomllib.loads(text), client.run("schema").check().json())
    assert "trained" in client.run("run", "train", "--on", "lab").check().stdout
    assert "already exists" in client.run("init").check(2).stderr
    assert (client.project / "offsite.toml").read_text() == text


def test_a_line_that_is_not_toml_works_and_is_shown_with_its_quotes(client):
    client.write("offsite.toml", '[jobs.train]\ncommand = "true"\ntime = 90m\nvars = { a = 007, b = True }\n')
    result = client.run("run", "train", "--dry-run", "--json").check()
    assert result.json()
    assert [line.partition("offsite.toml, ")[2] for line in result.stderr.splitlines() if "TOML" in line] == [
        'line 3, is not valid TOML. It is read as: time = "90m"',
        'line 4, is not valid TOML. It is read as: vars = { a = "007", b = "True" }',
    ]
