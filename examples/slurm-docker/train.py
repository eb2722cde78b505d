"""Stands in for your trainer: fits y = 3x by gradient descent, and carries on from its checkpoint."""

import json
import os
import shutil
from pathlib import Path

import click


@click.command()
@click.option("--mode", type=click.Choice(["train", "infer"]))
@click.option("--config", type=Path)
@click.option("--out", type=Path)
def main(mode: str, config: Path, out: Path) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    checkpoint = out / "checkpoint.json"
    state = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"step": 0, "weight": 0.0}
    if mode == "infer":
        print(f"f(2) = {2 * state['weight']:.2f}")
        return
    shutil.copy(config, out / f"config-{os.environ['OFFSITE_ATTEMPT']}.json")
    settings = {name: os.environ.get(name, "-") for name in ("WORLD_SIZE", "MILESTONES", "WORKERS", "CUDA_WHEELS")}
    print(f"from step {state['step']}", *(f"{name}={value}" for name, value in settings.items()))
    rate, samples = json.loads(config.read_text())["rate"], int(os.environ["SAMPLES"])
    for sample in range(samples):
        x = sample / samples
        state["weight"] -= rate * (state["weight"] - 3) * x * x
    state["step"] += samples
    checkpoint.write_text(json.dumps(state))


if __name__ == "__main__":
    main()
