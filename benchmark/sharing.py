"""Small trials on one of this machine's own GPUs, outside the lab, whose GPUs are stand-ins."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from .measure import compared, medians

WHAT = "Eight small trials on one real GPU, with `--gpus 1/8`"
TRAINER = """\
import sys, torch
torch.manual_seed(int(sys.argv[1]))
device = sys.argv[2]
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(int(sys.argv[3])):
    x = torch.randn(256, 64, device=device)
    optimizer.zero_grad()
    (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
"""


def shares(repeats=3):
    """TORCH_PYTHON names a Python whose PyTorch can use the GPU."""
    python = os.environ.get("TORCH_PYTHON", "python3")
    if subprocess.run([python, "-c", "import torch; torch.ones(1).cuda()"], capture_output=True).returncode:
        yield WHAT, "skipped: no GPU, or no PyTorch for it in TORCH_PYTHON", "", "", "", ""
    else:
        yield shared_against_in_turn(repeats, python, "cuda", steps=10_000)


def shared_against_in_turn(repeats, python, device, steps):
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder, "project")
        project.mkdir()
        (project / "train.py").write_text(TRAINER)
        own = {"XDG_CONFIG_HOME": folder, "XDG_STATE_HOME": folder}
        env = {"CUDA_VISIBLE_DEVICES": "0", **os.environ, **own}

        def sweep(*options):
            def sample():
                launch = ["offsite", "run", "-o", f"root={folder}/root", "--grid", "seed=1,2,3,4,5,6,7,8", *options]
                command = [python, "train.py", "{{seed}}", device, str(steps)]
                began = time.monotonic()
                result = subprocess.run([*launch, *command], cwd=project, env=env, capture_output=True, text=True)
                assert result.returncode == 0, result.stderr[-2000:]
                return time.monotonic() - began

            return sample

        shared, in_turn = medians(
            repeats, sweep("--gpus", "1/8"), sweep("--gpus", "1", "--parallel", "1"), warm_up=False
        )
        return compared(WHAT, shared, "in turn", in_turn)
