"""The lines of a command's own scripts that bear on its GPUs and its scheduler, which only a notice can deal with."""

import os
import re
from pathlib import Path

from offsite.config.project import Project
from offsite.config.text import read_text
from offsite.shared.nvidia import MASK

LARGEST_FILE, MOST_FILES, MOST_TEXT = 2**20, 20, 4000
ARRAY_INDEX = "SLURM_ARRAY_TASK_ID|PBS_ARRAYID|PBS_ARRAY_INDEX|SGE_TASK_ID|LSB_JOBINDEX"
_SHELL = re.compile(
    rf"(?m)^(?:#(?:SBATCH|PBS|BSUB|\$)[ \t]+-.*|(?![ \t]*#).*(?:{MASK}|{ARRAY_INDEX}"
    r"|SLURM_SUBMIT_DIR|PBS_O_WORKDIR|SGE_O_WORKDIR|LS_SUBCWD"
    r"|\b(?:srun|sbatch|qsub|scontrol|torchrun|torch\.distributed|accelerate|deepspeed|mpirun|mpiexec|horovodrun)\b).*)"
)
_LINES = {
    ".py": re.compile(rf"""(?m)^(?![ \t]*#).*environ\[["']{MASK}["']\] *=(?!=).*"""),
    **dict.fromkeys((".yaml", ".yml"), re.compile(r"(?m)^(?:num_processes|gpu_ids):.*")),  # accelerate's
    **dict.fromkeys((".sh", ".bash", ".zsh", ".sbatch", ".slurm", ".sl", ".pbs", ".sge", ".job", ".sub", ""), _SHELL),
}


def read_excerpts(project: Project, command: str, script: str | None) -> dict[str, str]:
    """By the word that names the file. What a shell script names is read too. `script` is one, whatever its name."""
    excerpts = {}
    seen: set[Path] = set()
    waiting = _paths_in(command)
    while waiting and len(seen) < MOST_FILES:
        word = waiting.pop(0)
        path, suffix = project.find(word), os.path.splitext(word)[1]
        pattern = _SHELL if word == script else _LINES.get(suffix)
        if not pattern or path in seen or not os.path.isfile(path) or not os.access(path, os.R_OK):
            continue
        seen.add(path)
        text = read_text(path, errors="replace") if path.stat().st_size <= LARGEST_FILE else ""
        if not suffix and word != script and not re.match(r"#!.*sh\b", text):
            continue
        text = re.sub(r"\\\n", " ", text)
        if lines := pattern.findall(text):
            excerpts[word] = "\n".join(lines)[:MOST_TEXT] + "\n"
        if pattern is _SHELL:
            waiting += _paths_in(re.sub(r"(?m)^[ \t]*#.*", "", text))
    return excerpts


def _paths_in(text: str) -> list[str]:
    words = dict.fromkeys(re.findall(r"""[^\s\0;&|"'()=<>]+""", text))
    return [word for word in words if len(word) < 256 and ("." in word or "/" in word) and word[0] not in "-$~"][:500]
