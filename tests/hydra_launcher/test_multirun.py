"""Hydra programs on a laptop or a login node, whose jobs run on real hosts and a real Slurm."""

import json
import re
import sysconfig
import textwrap

import pytest
import yaml
from lab import BOARD, PYTHON, REPO, VENV, need, wait_until

NEXT_HYDRA = REPO / ".cache/next-hydra"
APP = f"""
    import glob, json, os, socket, sys, time
    from dataclasses import dataclass
    import hydra
    from hydra.core.config_store import ConfigStore
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    @dataclass
    class Adam:
        beta: float = 0.9

    class Diverged(Exception):
        pass

    ConfigStore.instance().store(group="optimizer", name="adam", node=Adam)

    @hydra.main(config_path="conf", config_name="config", version_base="1.3")
    def main(cfg):
        while cfg.gate and not os.path.exists("{BOARD}/" + cfg.gate):
            time.sleep(0.05)
        if cfg.x == 13:
            raise Diverged("unlucky")
        own, top = HydraConfig.get(), hydra.utils.get_original_cwd()
        seen = dict(
            OmegaConf.to_container(cfg, resolve=True), host=socket.gethostname(), cwd=os.getcwd(), env=dict(os.environ),
            original=top, output=own.runtime.output_dir, num=own.job.num, id=own.job.id,
            optimizer=type(OmegaConf.to_object(cfg.optimizer)).__name__, python=sys.executable, hydra=hydra.__version__,
            files=[os.path.relpath(at, top) for at in glob.glob(top + "/**", recursive=True) if os.path.isfile(at)],
        )
        with open(os.path.join(own.runtime.output_dir, "seen.json"), "w") as file:
            json.dump(seen, file)
        return (cfg.x - 2) ** 2

    if __name__ == "__main__":
        OmegaConf.register_new_resolver("double", lambda x: 2 * x)
        main()
        print("after the multirun")
"""
CONFIG = """
defaults:
  - optimizer: adam
  - optional local: default
  - _self_
  - override hydra/launcher: offsite
x: 1
twice: ${double:${x}}
gate: null
hydra:
  sweep:
    dir: multirun/${now:%H-%M-%S.%f}
"""
CALLBACK = """
    import json, pathlib
    from hydra.experimental.callback import Callback

    class Note(Callback):
        def on_job_end(self, config, job_return, **_):
            pathlib.Path(config.hydra.runtime.output_dir, "ended").write_text(str(job_return.return_value))

        def on_multirun_end(self, config, **_):
            print("ended:", sorted(each.read_text() for each in pathlib.Path(config.hydra.sweep.dir).glob("*/ended")))
"""
ON_HOST = ("hydra.launcher.on=gpu-1", f"hydra.launcher.venv={VENV}")


def write_app(client, hydra_keys=""):
    client.write("app.py", APP)
    client.write("conf/config.yaml", CONFIG + textwrap.indent(textwrap.dedent(hydra_keys), "  "))


def multirun(client, *words, **options):
    return client.start(PYTHON, "app.py", "-m", *words, **options)


def seen(client):
    return [json.loads(file.read_text()) for file in sorted(client.project.glob("multirun/*/*/seen.json"))]


def next_hydra():
    need((NEXT_HYDRA / "installed").exists(), "the next Hydra: scripts/setup")
    return {"PYTHONPATH": str(NEXT_HYDRA)}


def test_a_laptops_multirun_runs_on_a_host_without_offsite_and_its_folders_come_home(client, host):
    # This Python has Hydra's packages, and neither offsite nor its plugin.
    packages = sysconfig.get_path("purelib")
    write_app(
        client,
        f"""
        searchpath: ["file://{client.project}/more"]
        callbacks: {{note: {{_target_: notes.Note}}}}
        job: {{chdir: true, env_copy: [COLOUR]}}
        launcher:
          on: gpu-1
          name: first
          gpus: 1
          python: /usr/bin/python3
          env: {{PYTHONPATH: {packages}}}
        """,
    )
    client.write("notes.py", CALLBACK)
    client.write("more/model/big.yaml", "width: 512\n")
    client.write("extra/data/small.yaml", "rows: 3\n")
    client.write("outputs/2020-01-01/10-00-00/model.pt", "old")
    client.write("outputs/2020-01-01/10-00-00/.hydra/config.yaml", "x: 1\n")
    words = ("x=1,5", "+model=big", "+data=small", "--config-dir", f"{client.project}/extra")
    result = multirun(client, *words, env={"COLOUR": "red"}).wait().check()
    assert "ended: ['1', '9']\nafter the multirun" in result.stdout
    for number, job in enumerate(seen(client)):
        assert (job["host"], job["num"], job["id"], job["env"]["COLOUR"]) == ("gpu-1", number, f"first_{number}", "red")
        assert (job["twice"], job["optimizer"]) == (2 * job["x"], "Adam")
        assert (job["model"], job["data"]) == ({"width": 512}, {"rows": 3})
        assert job["cwd"] == job["output"] and job["output"].startswith(job["original"] + "/multirun/")
    (folder,) = client.project.glob("multirun/*")
    assert yaml.safe_load((folder / "1/.hydra/overrides.yaml").read_text()) == ["x=5", "+model=big", "+data=small"]
    assert (folder / "0/app.log").exists()
    assert client.show("first/01")["settings"] == {"x": "5", "model": "big", "data": "small"}
    assert "after the multirun" not in client.run("logs", "first/00").check().stdout

    # The name is taken, and of the earlier folders only what is asked for is sent.
    start = f"multirun/{folder.name}/0/ended"
    words = ("+old=outputs/2020-01-01", f"+start={start}", f"hydra.launcher.data={start}")
    result = multirun(client, *words, env={"COLOUR": "red"}).wait().check()
    assert "as first-2" in result.stdout and "names outputs/2020-01-01, which is not sent" in result.stderr
    assert [path for path in seen(client)[2]["files"] if path.startswith("outputs/") or folder.name in path] == [start]


def test_a_failed_job_gives_its_own_exception_and_is_resumed_with_the_mended_script(client, host):
    write_app(client)
    result = multirun(client, "x=13,3", "hydra.launcher.name=r", *ON_HOST).wait().check(1)
    assert 'raise Diverged("unlucky")' in result.stderr and "\nDiverged: unlucky\n" in result.stderr
    assert "offsite show r/00" in result.stderr and [job["x"] for job in seen(client)] == [3]
    assert len(list(client.project.glob("multirun/*/0/app.log"))) == 1
    client.write("app.py", APP.replace("13", "14"))
    client.run("resume", "r/00", "--sync").check()
    assert client.python("import offsite; print(offsite.get('r/00').result())").check().stdout == "121\n"


@pytest.mark.parametrize("how", ["detach", "ctrl-c"])
def test_jobs_that_nobody_waits_for_carry_on_and_a_pull_fills_their_folders(lab, client, host, how):
    write_app(client)
    words = ("x=1,2", "gate=go", "hydra.launcher.name=r", *ON_HOST)
    if how == "detach":
        result = multirun(client, *words, "hydra.launcher.detach=true").wait().check()
        assert "have only been launched" in result.stderr
    else:
        process = multirun(client, *words)
        process.wait_for("#1 r/01")
        process.interrupt()
        result = process.wait().check(130)
        assert "carry on" in result.stderr and "Traceback" not in result.stderr
    assert "offsite wait r " in result.stderr and "offsite pull r " in result.stderr and not seen(client)
    client.write("conf/config.yaml", "edited: [")
    lab.open_gate("go")
    client.run("wait", "r").check()
    client.run("pull", "r").check()
    assert [job["x"] for job in seen(client)] == [1, 2]


def test_the_optuna_sweeper_gets_each_batchs_values_under_the_next_hydra(lab, client, host):
    write_app(client, f"launcher: {{on: gpu-1, name: tune, venv: {VENV}, env: {{PYTHONPATH: {NEXT_HYDRA}}}}}")
    words = ("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=2", "x=choice(0,1,2,7)")
    refused = multirun(client, *words, "hydra.launcher.detach=true", env=next_hydra()).wait().check(1)
    assert "no values come back, and OptunaSweeper needs them" in refused.stderr and not client.json("ps", "--all")
    process = multirun(client, *words, "gate=go", env=next_hydra())
    process.wait_for("#1 tune/01")
    client.write("app.py", APP + "    # edited\n")
    lab.open_gate("go")
    assert "tune-2 has newer files than the batch before it: app.py." in process.wait().check().stderr
    (results,) = client.project.glob("multirun/*/optimization_results.yaml")
    assert yaml.safe_load(results.read_text()) == {"name": "optuna", "best_params": {"x": 2}, "best_value": 0}
    jobs = seen(client)
    assert [job["id"] for job in jobs] == ["tune_0", "tune_1", "tune-2_0", "tune-2_1"]
    assert sorted(job["x"] for job in jobs) == [0, 1, 2, 7] and jobs[0]["hydra"].startswith("1.4")


def test_on_a_login_node_submitits_keys_reach_slurm_and_jobs_work_in_the_users_folder(lab, slurm):
    client = lab.client(machine=slurm.login)
    write_app(
        client,
        """
        launcher:
          submitit_folder: ${hydra.sweep.dir}/.submitit/%j
          name: ${hydra.job.name}
          timeout_min: 7
          gres: gpu:a100:2
          cpus_per_task: 1
          tasks_per_node: 1
          partition: gpu
          exclude: node1
          array_parallelism: 1
          max_num_timeout: 1
          signal_delay_s: 45
          setup: [export FROM_SETUP=yes]
          additional_parameters: {mail_type: NONE}
        """,
    )
    client.write(".gitignore", "data\n")
    client.write("data/rows.csv", "1\n")
    process = multirun(client, "x=1,2", "gate=go", "+place=${oc.env:PLACE,none}", env={"PLACE": "here"})
    process.wait_for("#1 app/01")
    client.write("app.py", "raise SystemExit('edited')")
    wait_until(lambda: list(client.project.glob("multirun/*/0/app.log")), "the live job's log")
    lab.open_gate("go")
    result = process.wait().check()
    assert "`submitit_folder` has no effect" in result.stderr and "hydra.launcher.secrets=PLACE" in result.stderr
    submitted = str(slurm.calls("sbatch"))
    for option in ("--time=00:07:00", "--gres=gpu:a100:2", "--partition=gpu", "--mail-type=NONE", "--array=0-1%1"):
        assert option in submitted
    assert len(seen(client)) == 2
    for job in seen(client):
        assert (job["host"], job["python"], job["env"]["FROM_SETUP"]) == ("node2", PYTHON, "yes")
        assert job["cwd"] == job["original"] == "/home/alice/project" and "data/rows.csv" in job["files"]


def test_in_place_a_job_that_ends_leaves_the_files_of_a_live_one_alone(lab, client):
    write_app(client)
    process = multirun(
        client, "gate=first,second", "hydra.launcher.parallel=2", f"hydra.launcher.in_place={client.project}"
    )
    (log,) = wait_until(lambda: list(client.project.glob("multirun/*/1/app.log")), "the second job's log")
    original = log.stat().st_ino
    lab.open_gate("first")
    wait_until(lambda: list(client.project.glob("offsite-results/*/00/multirun/*/1/app.log")), "the first job's pull")
    lab.open_gate("second")
    process.wait().check()
    assert len(seen(client)) == 2 and log.stat().st_ino == original


def test_lightning_starts_its_further_ranks_from_a_module_of_the_copy(client, host):
    client.write("conf/__init__.py", "")
    client.write("conf/config.yaml", "defaults: [_self_, {override hydra/launcher: offsite}]\nx: 1\n")
    client.write("trainer/__init__.py", "")
    client.write(
        "trainer/main.py",
        """
        import hydra, torch
        from hydra.core.hydra_config import HydraConfig
        from lightning.fabric import Fabric

        @hydra.main(config_path="../conf", config_name="config", version_base="1.3")
        def main(cfg):
            fabric = Fabric(accelerator="cpu", devices=2)
            fabric.launch()
            total = fabric.all_reduce(torch.tensor(cfg.x), reduce_op="sum")
            with open(f"{HydraConfig.get().runtime.output_dir}/rank{fabric.global_rank}", "w") as file:
                file.write(str(int(total)))
            fabric.barrier()

        if __name__ == "__main__":
            main()
        """,
    )
    client.start(PYTHON, "-m", "trainer.main", "-m", "x=4", "hydra.job.chdir=true", *ON_HOST).wait(200).check()
    assert {file.name: file.read_text() for file in client.project.glob("multirun/*/*/0/rank*")} == {
        "rank0": "8",
        "rank1": "8",
    }


def test_a_script_that_pip_has_made_starts_the_projects_function_by_name(client, host):
    client.write("tool/__init__.py", "")
    client.write(
        "tool/main.py",
        """
        import hydra

        @hydra.main(version_base="1.3")
        def main(cfg):
            print(__file__)
        """,
    )
    script = client.write("~/bin/tool", "from tool.main import main\nmain()\n")
    words = ("-m", "hydra/launcher=offsite", "hydra.launcher.name=r", *ON_HOST)
    client.start(PYTHON, script, *words, env={"PYTHONPATH": client.project}).wait().check()
    assert re.search(r"/home/alice/\.offsite/.*/tool/main\.py", client.run("logs", "r/00").check().stdout)


def test_tasks_per_node_starts_the_task_once_for_each_gpu(client, slurm):
    write_app(client)
    client.write("app.py", APP.replace('"seen.json"', 'os.environ["RANK"] + ".json"'))
    keys = ("on=hpc", f"venv={VENV}", "tasks_per_node=2", "gpus_per_node=2")
    result = multirun(client, *(f"hydra.launcher.{each}" for each in keys)).wait(200).check()
    assert "not in SLURM_PROCID" in result.stderr
    assert sorted(file.name for file in client.project.glob("multirun/*/0/*.json")) == ["0.json", "1.json"]


@pytest.mark.parametrize(
    "word, message",
    [
        ("hydra.launcher.partition=gpu", "this machine is not part of one"),
        ("+hydra.launcher.gpu=1", "unknown key `gpu`"),
        ("local=secret", "The jobs need conf/local/secret.yaml, which is ignored"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_runs(client, word, message):
    write_app(client)
    client.write(".gitignore", "secret.yaml\n")
    client.write("conf/local/secret.yaml", "x: 5\n")
    result = multirun(client, word).wait().check(1)
    assert message in result.stderr and "Traceback" not in result.stderr and not client.json("ps", "--all")
