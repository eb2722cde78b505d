"""Stands in for rolling a policy out: TASK POLICY EPISODES."""

import sys
from pathlib import Path

task, policy, episodes = sys.argv[1:]
Path("episodes.txt").write_text("".join(f"{task} {policy} {episode}\n" for episode in range(int(episodes))))
