"""A scheduler's options as data, whether they come from a batch script, from keys or from `scheduler_args`."""

import math
import re
import shlex
from typing import List, Mapping, NamedTuple, Optional, Sequence

from offsite.shared.errors import UsageError
from offsite.shared.schema import Spec

_SLURM_LETTERS = {
    "-A": "--account",
    "-a": "--array",
    "-c": "--cpus-per-task",
    "-D": "--chdir",
    "-d": "--dependency",
    "-e": "--error",
    "-G": "--gpus",
    "-J": "--job-name",
    "-M": "--clusters",
    "-N": "--nodes",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-Q": "--quiet",
    "-q": "--qos",
    "-t": "--time",
    "-W": "--wait",
}
_SEVERAL_VALUES = ("-pe", "-binding")


class Option(NamedTuple):
    name: str  # with its dashes
    value: Optional[str] = None

    @property
    def words(self) -> List[str]:
        if self.value is None:
            return [self.name]
        if self.name.startswith("--"):
            return [self.name + "=" + self.value]
        # Grid Engine has `-pe smp 4` and `-soft -l x=1`.
        return [*self.name.split(), *(self.value.split() if self.name in _SEVERAL_VALUES else [self.value])]

    @property
    def text(self) -> str:
        if self.value is None:
            return self.name
        if "\n" in self.value or "\r" in self.value:
            raise UsageError(f"The value for {self.name} has a line break.", repr(self.value), "Remove it.")
        if self.name.startswith("--"):
            return self.name + "=" + shlex.quote(self.value)
        return " ".join(map(shlex.quote, self.words))


def parse_options(words: Sequence[str], marker: str = "") -> List[Option]:
    """Takes --name=value, --name value, -x value and -xvalue. Grid Engine has -name value in place of the last."""
    options: List[Option] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            options.append(Option(name, value if equals else None))
        elif re.match(r"-[A-Za-z]", word):
            options.append(Option(word) if marker == "#$" else Option(word[:2], word[2:] or None))
        elif options and options[-1].value is None:
            options[-1] = Option(options[-1].name, word)
        elif options and marker == "#$":  # -pe has two values, and a list may have spaces
            name, so_far = options[-1].name, options[-1].value or ""
            options[-1] = Option(
                name, f"{so_far} {word}" if name in _SEVERAL_VALUES else f"{so_far.rstrip(',')},{word}"
            )
        else:
            hint = "Give each value its option. Heterogeneous jobs are not supported."
            raise UsageError("A scheduler option cannot be read.", word, hint, "bad_directive")
    return _marked_soft(options) if marker == "#$" else options


def _marked_soft(options: Sequence[Option]) -> List[Option]:
    """Between Grid Engine's -soft and -hard, resources and queues are only wishes."""
    marked, is_soft = [], False
    for name, value in options:
        if name in ("-soft", "-hard"):
            is_soft = name == "-soft"
        else:
            marked.append(Option("-soft " + name if is_soft and name in ("-l", "-q") else name, value))
    return marked


def directives_in(script: Optional[str], marker: str) -> List[Option]:
    """The options up to the first command. Line by line, or one without a value would take the next line's word."""
    head = re.split(r"(?m)^[ \t]*[^#\s]", script or "", maxsplit=1)[0]
    if marker == "#$":
        # Grid Engine reads on, but one must come first: a script that writes jobs for qsub has such lines further down.
        pattern = re.compile(r"(?m)^#\$[ \t]*(-[A-Za-z].*)")
        lines = pattern.findall(script or "") if pattern.search(head) else []
        return parse_options([word for line in lines for word in shlex.split(line, comments=True)], marker)
    lines = re.findall(rf"(?m)^{re.escape(marker)}[ \t]+(.*)", head)
    return [option for line in lines for option in parse_options(shlex.split(line, comments=True))]


def long_names(options: Sequence[Option]) -> List[Option]:
    """Of sbatch's options."""
    return [Option(_SLURM_LETTERS.get(name, name), value) for name, value in options]


def last_value(options: Sequence[Option], names: str) -> Optional[str]:
    """`names` is a pattern."""
    return next((option.value for option in reversed(options) if re.fullmatch(names, option.name)), None)


def seconds_in(text: str) -> Optional[float]:
    """Of [D-][[H:]M:]S. None for words such as UNLIMITED."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(?:(\d+):)?(\d+):)?(\d+)", text.strip())
    return float(sum(int(n or 0) * unit for n, unit in zip(match.groups(), (86400, 3600, 60, 1)))) if match else None


def clock(seconds: float) -> str:
    """Always the full form, rounded up: each scheduler reads shorter ones in its own way."""
    whole = math.ceil(seconds)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"


def in_units(size: int, megabytes: str, gigabytes: str) -> str:
    count = math.ceil(size / 2**20)
    return f"{count}{megabytes}" if count % 1024 else f"{count // 1024}{gigabytes}"


def marker_of_script(text: str) -> str:
    """The scheduler that a batch script was written for."""
    return next((marker for marker in ("#SBATCH", "#PBS") if directives_in(text, marker)), "#$")


def unset_in_script(spec: Spec, env: Mapping[str, str]) -> List[str]:
    """The scheduler's variables that the script reads, with no default of its own, and that have no value here."""
    text = re.sub(r"(?m)^\s*#.*|'[^'\n]*'|\\\$", "", spec["script_text"] or "")  # quoted ones are for srun's tasks
    read = set(re.findall(r"\$\{?((?:SLURM|PBS|SGE)_\w+|TMPDIR)\b(?!:?[-=+?])", text))
    return sorted(name for name in read if name not in env and name + "=" not in text)


def one_task_on(host: str, spec: Spec, srun: str = "srun") -> List[str]:
    """Starts a step inside a Slurm job: for a further rank, for `exec`, and for a container of pyxis."""
    one = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--nodelist=" + host]
    target: Mapping[str, object] = spec["target"]
    own = None if target.get("hold") else spec["gpus"]  # in a hold, its mask picks among all of the job's GPUs
    if own and own["count"] and str(target.get("gpu_flag")).lstrip("-") == "gpus":
        # Or else the step asks this one node for the whole job's GPUs.
        one.append(f"--gpus={own['count']}")
    return [srun, "--overlap", "--export=ALL", "--mpi=none", "--quiet", *one]
