"""`pipeline -d`: the job steps are queued at once, and the laptop may close."""

import pytest
from lab import BOARD, PYTHON, gate, wait_until

TRAIN = """
    import argparse, hashlib, pathlib, torch
    parser = argparse.ArgumentParser()
    parser.add_argument("--init")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--to", default="outputs")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    model = torch.nn.Linear(8, 1)
    if args.init:
        model.load_state_dict(torch.load(args.init))
    inputs, optimizer = torch.randn(64, 8), torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(args.steps):
        optimizer.zero_grad()
        (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    pathlib.Path(args.to).mkdir(exist_ok=True)
    torch.save(model.state_dict(), f"{args.to}/last.pt")
    print("weights", hashlib.sha256(str(model.weight.tolist()).encode()).hexdigest())
"""
WEEK = f"""
    [jobs.pretrain]
    on = "cluster"
    gpus = 1
    modules = ["Python/3"]
    command = "{gate()}; python train.py --steps 30"

    [jobs.tune]
    extends = "pretrain"
    command = "python train.py --steps 10 --seed 1 --init {{{{pretrain}}}}/outputs/last.pt"

    [jobs.evaluate]
    extends = "pretrain"
    command = "python train.py --steps 0 --init tuned.pt | tee outputs/score"

    [pipelines.week]
    steps = [
        {{ job = "pretrain" }},
        {{ job = "tune" }},
        {{ job = "evaluate", options.inputs = {{ "tuned.pt" = "{{{{tune.run}}}}:*.pt" }} }},
        {{ name = "report", local = "cp {{{{evaluate}}}}/outputs/score score" }},
    ]
"""


@pytest.mark.timeout(600)
def test_pretrain_tune_and_evaluate_on_slurm_with_the_laptop_off(lab, slurm_site, slurm):
    client = slurm_site.client
    client.write("train.py", TRAIN)
    client.write("offsite.toml", WEEK)
    assert "not queued: report" in client.run("pipeline", "week", "-d").check().stderr
    assert sorted(slurm.jobs().values())[:2] == ["PENDING", "PENDING"]
    client.drop_connections()
    client.machine.partition()
    lab.open_gate()
    by_hand = (
        f"{PYTHON} train.py --steps 30 --to ../a; {PYTHON} train.py --steps 10 --seed 1 --init ../a/last.pt --to ../b"
    )
    pretrained, tuned = client.sh(by_hand, timeout=300).check().stdout.splitlines()
    wait_until(lambda: not slurm.jobs(), slurm.jobs, timeout=400)
    assert len(slurm.calls("sbatch")) == 3

    client.machine.heal()
    assert [run["state"] for run in client.json("ps")] == ["succeeded"] * 3
    client.run("pipeline", "week").check()
    assert (client.project / "score").read_text().strip() == tuned != pretrained
    assert len(slurm.calls("sbatch")) == 3


STEPS = f"""
    jobs.make = {{ on = "gpu-1", command = "{gate()}; test -e {BOARD}/mended && echo {{{{item}}}} > outputs/part" }}
    jobs.join = {{ on = "gpu-2", cwd = "src", pull = false, command = "sh join.sh" }}
    pipelines.p.steps = [{{ job = "make", each = ["x", "y"] }}, {{ job = "join", args = ["{{{{make}}}}"] }}]
"""


def test_a_failed_queue_is_queued_again_and_then_followed_across_hosts(lab, client, pool):
    client.write("offsite.toml", STEPS)
    client.write("src/join.sh", 'for part; do cat "$part/outputs/part"; done')
    client.run("pipeline", "p", "-d").check()
    assert client.run("pipeline", "p", "-d").check().stderr.count("is live") == 3
    lab.open_gate()
    wait_until(lambda: [run["state"] for run in client.json("ps")] == ["failed", "stopped", "queued"], "the failure")

    (lab.board / "go").unlink()
    (lab.board / "mended").touch()
    client.run("pipeline", "p", "-d").check()
    lab.open_gate()
    assert client.run("pipeline", "p").check().stdout == "x\ny\n"
    assert [run["state"] for run in client.json("ps")] == ["succeeded", "succeeded", "stopped", "succeeded"]


def test_queueing_ends_at_a_step_that_needs_this_machine(client, host):
    steps = '[{ job = "a" }, { name = "b", job = "a", options.data = ["{{a}}/outputs"] }]'
    client.write(
        "offsite.toml", f'jobs.a = {{ on = "gpu-1", command = "touch outputs/x" }}\npipelines.p.steps = {steps}'
    )
    assert "not queued: b" in client.run("pipeline", "p", "-d").check().stderr
    client.run("pipeline", "p").check()
    assert len(client.json("ps")) == 2
    client.write("offsite.toml", 'pipelines.p.steps = [{ local = "true" }]')
    client.run("pipeline", "p", "-d").refused(2, "nothing for -d to queue")
