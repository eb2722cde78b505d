"""Stands in for your trainer: a random search, with a package from the modules and one from the requirements."""

import os
from pathlib import Path

import click
import numpy


@click.command()
@click.option("--run-dir", type=Path)
@click.option("--steps", default=1000)
def main(run_dir: Path, steps: int) -> None:
    gaits = numpy.random.default_rng(0).uniform(-1, 1, (steps, 4))
    numpy.savetxt(run_dir / "gait.txt", gaits[numpy.square(gaits - 0.5).sum(axis=1).argmin()])
    print(f"{steps} steps with MUJOCO_GL={os.environ['MUJOCO_GL']}")


if __name__ == "__main__":
    main()
