"""Keeps a command's --nproc_per_node and the number of GPUs in agreement."""

import re

LAUNCHER = re.compile(r"\btorchrun\b|\btorch\.distributed\.(run|launch)\b")
FLAG = re.compile(r"(--nproc[-_]per[-_]node[= \0]+[\"']?)(\d+|gpu|auto)\b")


def process_count(command: str | list[str]) -> str | None:
    """The flag's value: a number, `gpu` or `auto`."""
    text = command if isinstance(command, str) else "\0".join(command)
    match = LAUNCHER.search(text) and FLAG.search(text)
    return match[2] if match else None


def with_gpu_count(command: str | list[str]) -> str | list[str]:
    if isinstance(command, str):
        return FLAG.sub(r"\1{{gpus}}", command, count=1)
    return FLAG.sub(r"\1{{gpus}}", "\0".join(command), count=1).split("\0")
