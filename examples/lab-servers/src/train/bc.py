"""Stands in for your trainer: takes Hydra-style settings, announces a tracker run, and saves in outputs/DATE/TIME."""

import json
import os
import sys
import time
from pathlib import Path

settings = dict(word.split("=", 1) for word in sys.argv[1:])
settings["devices"] = os.environ.get("CUDA_VISIBLE_DEVICES")
settings["ranks"] = os.environ.get("WORLD_SIZE", "1")
if os.environ.get("RANK", "0") == "0":
    print(f"wandb run name: {os.environ['OFFSITE_RUN']}-wave-7")
    folder = Path(time.strftime("outputs/%Y-%m-%d/%H-%M-%S"))
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("epoch_1.pt", "epoch_2.pt", "actor_last.pt"):
        (folder / name).write_text(json.dumps({"checkpoint": name, **settings}))
time.sleep(float(os.environ.get("SECONDS_TO_TRAIN", "0")))
