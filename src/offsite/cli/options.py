"""The options that set a job's keys, for every command that starts one."""

from collections.abc import Callable, Collection
from typing import Any

import click

from offsite.config.flags import merge, parse_overrides
from offsite.shared.errors import UsageError
from offsite.shared.schema import Table

from .common import Function, completer

# flag, metavar (None for a switch), help. common.py has each one's heading in --help.
KEY_OPTIONS = (
    ("--name", "NAME", "An ended name continues in its folder. Default: generated."),
    ("--sweep", "FILE", "A JSON, YAML, TOML or CSV file of trials, or a W&B sweep file."),
    ("--gpus", "N|TYPE[:N]|all", "GPUs for each node; 0 asks for none, and 0.25 for a share of one."),
    ("--gpu-memory", "SIZE", "The least memory of each GPU, as in 40GB."),
    ("--gpu-ids", "0,1", "Preferred GPUs."),
    ("--force", None, "Take the GPUs even when they are busy."),
    ("--nodes", "N", "Number of nodes."),
    ("--cpus", "N", "CPUs for each node, on a cluster."),
    ("--memory", "SIZE", "Memory for each node, on a cluster."),
    ("--partition", "NAME", "Partition or queue."),
    ("--tpu", "TYPE", "TPU type, as in v4-32."),
    ("--spot", None, "Use a preemptible cloud machine."),
    ("--time", "DURATION", "Limit for each attempt: 45s, 2h, 1d12h or 12:00:00."),
    ("--attempts", "N", "Attempts for this launch; more follow a time limit, a preemption or a stall."),
    ("--stall", "DURATION", "Log the Python stacks and fail after this long with no output and no new result."),
    ("--checkpoint", "GLOB", "Where the job saves. {{checkpoint}} is the newest match."),
    ("--resume-args", "ARGS", "Added to the command once a checkpoint exists."),
    ("--config", "FILE", "Sent along; fills {{config}}."),
    ("--image", "IMAGE", "Run in this container image."),
    ("--ref", "GIT_REF", "Send this commit in place of the working tree."),
    ("--in-place", "DIR", "Run in this folder on the target; nothing is copied or deleted."),
    ("--tmux", None, "Give it a terminal that you can attach to."),
    ("--parallel", "N", "The most trials at once."),
    ("--trials", "N", "How many trials --search samples."),
    ("--seed", "N", "The same seed samples the same trials."),
    ("--early-stop", None, "Stop the trials whose --metric falls behind."),
    ("--keep", None, "Keep the cloud machine afterwards."),
    ("--vm", "NAME", "Use this kept machine."),
    ("--metric", "NAME", "The number to show and rank by, as in val_loss or max:accuracy."),
    ("--note", "TEXT", "A remark that is kept with the run."),
    ("--tag", "TAG", "A word by which `ps --tag` finds the run."),
    ("--data", "PATH", "Sent once and shared by runs; found at the same path."),
    ("--needs", "RUN", "Wait, holding no GPU, until this run or sweep has succeeded."),
    ("--input", "PATH=RUN:GLOB", "Put the newest match among RUN's results at PATH. Waits for a live RUN."),
    ("--grid", "K=A,B", "One trial for each combination."),
    ("--search", "K=KIND:A,B", "Sample K from loguniform:, uniform:, int: or choice:."),
    ("--mean-over", "K", "Rank trials that differ only in K, such as the seed, as one."),
    ("--env", "K=V", "Set a variable."),
    ("--secret", "K", "Pass this variable on from your shell, and keep it out of all records."),
    ("--env-file", "FILE", "Variables from a file, kept as secrets."),
    ("--set", "K=V", "Fill {{K}}."),
    ("-o", "KEY=VALUE", "Set any key of the job or the target. `offsite help keys` lists them."),
)
REPEATED = (
    *("--tag", "--data", "--needs", "--input", "--grid", "--search", "--mean-over"),
    *("--env", "--secret", "--env-file", "--set", "-o"),
)
FOR_NEW_RUNS = ("--name", "--sweep", "--grid", "--search", "--trials", "--seed")
_FORMS = {
    "--input": ("PATH=RUN:GLOB", "init.pt=pretrain:last.pt"),
    "--search": ("K=KIND:A,B", "lr=loguniform:1e-5,1e-2"),
}


def job_options(new_run: bool = True, only: Collection[str] = ()) -> Callable[[Function], Function]:
    """The command receives them as keyword arguments, which `flags_from` turns into keys."""
    on_help = "A target, `local`, an SSH host, the ending of one, or a pattern. a,b takes the first that can start."

    def decorate(function: Function) -> Function:
        for flag, metavar, text in reversed(KEY_OPTIONS):
            if flag in only or not (only or (flag in FOR_NEW_RUNS and not new_run)):
                is_flag = None if metavar else True  # to click, False means that the value may be left out
                option = click.option(flag, metavar=metavar, is_flag=is_flag, multiple=flag in REPEATED, help=text)
                function = option(function)
        return click.option("--on", metavar="TARGET", shell_complete=completer("targets"), help=on_help)(function)

    return decorate


def flags_from(options: dict[str, Any]) -> Table:
    flags = {key: value for key, value in options.items() if value not in (None, False, ())}
    overrides = parse_overrides(flags.pop("o", ()))
    for option, key in (("env", "env"), ("set", "vars"), ("input", "inputs"), ("search", "search")):
        if option in flags:
            flags[key] = _pairs(f"--{option}", flags.pop(option))
    if any("=" in name for name in flags.get("secret", ())):
        raise UsageError("--secret takes a variable's name, never its value.", "", "Export it, and pass --secret NAME.")
    flags |= {key: list(value) for key, value in flags.items() if isinstance(value, tuple)}
    if "grid" in flags:
        from offsite.config.sweeps.trials import parse_grid

        flags["grid"] = parse_grid(flags["grid"])
    return merge(overrides, flags)


def _pairs(option: str, given: tuple[str, ...]) -> dict[str, str]:
    for pair in given:
        if "=" not in pair or pair.startswith("="):
            form, example = _FORMS.get(option, ("K=V", "SEED=1"))
            raise UsageError(f"{option} {pair[:80]!r} is not {form}.", "", f"For example: {option} {example}")
    pairs = dict(pair.split("=", 1) for pair in given)
    if option == "--input" and len(pairs) < len(set(given)):
        raise UsageError("--input is given twice for one path.", "\n".join(given), "Give each input a path of its own.")
    if option == "--search":
        pairs = {key.strip(): value for key, value in pairs.items()}
        if len(pairs) < len(given):
            raise UsageError("--search is given twice for one setting.", "\n".join(given), "Give each setting once.")
    return pairs
