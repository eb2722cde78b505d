import json

from lab import VENV
from lab.pages import readme_commands


def test_the_page_of_the_lab_servers(lab, client):
    slow, first, second = (lab.add_host(name, gpus=2) for name in ("lab_3090_101", "lab_4090_228", "lab_4090_230"))
    client.copy_example("lab-servers")
    # Real conda has tests of its own. Here the environment is the tests' own, which has torchrun.
    table = client.project / "offsite.toml"
    table.write_text(table.read_text().replace('conda = "robot"', f'venv = "{VENV}"'))
    for source in (client.project / "src").rglob("*.py"):
        second.write(f"~/robot/{source.relative_to(client.project)}", source.read_text())
    second.sh("tmux new-session -d -s mine sleep 1000", user="alice").check()
    first.gpus.occupy(0, 1)
    gpus, best, there, wide, existing, long, stop, last, epoch, lmdb, zarr, nas = readme_commands("lab-servers")

    def checkpoint(run):
        (path,) = (client.project / "offsite-results" / run).glob("outputs/*/*/actor_last.pt")
        return json.loads(path.read_text())

    assert client.run(*gpus).check().stdout.count("free") == 4
    report = client.run(*best).check().json()
    assert (report["host"], report["gpu_ids"], report["command_name"]) == (second.name, [0], "src.train.bc")
    assert report["wandb_run_name"] == "best-wave-7" and report["tmux_name"]
    client.run("wait", "best").check()
    client.run(*there).check()
    assert checkpoint("there").items() >= {"devices": "1", "training.gpu_id": "0", "data.format": "zarr"}.items()
    client.run(*wide).check()
    assert (checkpoint("wide")["devices"], checkpoint("wide")["ranks"]) == ("1,0", "2")
    client.run(*existing).check()
    assert list(second.path("~/robot").glob("outputs/*/*/actor_last.pt"))

    client.run(*long).check()
    assert "offsite-long" in second.sh("tmux ls", user="alice").stdout
    client.run(*stop).check()
    assert second.sh("tmux ls -F '#S'; tmux kill-server", user="alice").stdout == "mine\n"

    assert '"checkpoint": "actor_last.pt"' in client.run(*last).check().stdout
    assert '"checkpoint": "epoch_1.pt"' in client.run(*epoch).check().stdout
    client.run(*lmdb).check()
    client.run(*zarr).check()
    for host in (slow, first, second):
        assert len(host.path("~/datasets/all.lmdb/data.mdb").read_text().splitlines()) == 25
        assert len(list(host.path("~/datasets/peg.zarr").iterdir())) == 20
        assert not host.path("~/datasets/door.zarr").exists()
    client.run(*nas).check()
    assert (client.home / "nas/all.lmdb/data.mdb").exists()
