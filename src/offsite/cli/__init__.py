"""Private. Parsing and printing only. A command's module is imported when that command runs."""

import gc
import importlib
import os
import sys

import click

from .invocation import Invocation, set_debug

# name: (module, one line for --help). The command is the module's attribute of the same name.
COMMANDS = {
    "Run": {
        "run": ("launch", "Run a command or a named job, here or on a target."),
        "resume": ("launch", "Start the next attempt of an ended run, here or elsewhere."),
        "rerun": ("launch", "Repeat a run from the start, with its own code, options and inputs."),
        "hold": ("hold", "Keep a cluster's allocation, so that runs start in it at once."),
        "stop": ("control", "End a run, and return once it is gone."),
        "pipeline": ("pipeline", "Run a named list of steps."),
    },
    "Look": {
        "ps": ("ps", "List live and recent runs."),
        "show": ("status", "Explain a run: its settings, and why it waits or failed."),
        "logs": ("status", "Print a run's output."),
        "wait": ("status", "Block until a run ends, and exit as it did."),
        "gpus": ("gpus", "Show who has which GPU."),
        "usage": ("usage", "Show what the project has spent, and what its budget leaves."),
        "top": ("top", "Watch GPUs, runs and logs live."),
    },
    "The record": {
        "compare": ("compare", "Put runs in one table: the settings that differ, and their metrics."),
        "plot": ("compare", "Draw the curves of a metric in the terminal."),
        "diff": ("diff", "Show what differed between two runs, their code included."),
        "tag": ("labels", "Add tags to a run, or remove them."),
        "note": ("labels", "Write a remark on a run."),
    },
    "Files": {
        "pull": ("transfer", "Bring results home."),
        "push": ("transfer", "Send data to a target."),
        "archive": ("transfer", "Finish a run's copy in its S3 archive, or renew a live run's credentials."),
        "rm": ("control", "Delete a run and its results from its host."),
        "clean": ("control", "Collect leftovers. Results are never among them."),
    },
    "Get inside": {
        "shell": ("inside", "Open a shell in a run, or in a new allocation."),
        "exec": ("inside", "Run a command inside a run, or in an ended run's folder."),
        "attach": ("inside", "Attach to the terminal of a run started with --tmux."),
        "forward": ("inside", "Forward a run's port to this machine."),
        "tensorboard": ("inside", "Open TensorBoard on one or more runs."),
        "jupyter": ("inside", "Open JupyterLab in a run, or in a new allocation."),
    },
    "Set up": {
        "init": ("setup", "Write an offsite.toml for this project."),
        "doctor": ("setup", "Check that targets are ready, with a cure for each fault."),
        "env": ("env", "Build or export the job's environment."),
        "vm": ("vm", "Manage kept cloud machines."),
        "skill": ("skill", "Print or install the instructions for a coding agent."),
        "schema": ("setup", "Print the JSON Schema of offsite.toml."),
        "completion": ("setup", "Print the shell completion script."),
        "help": ("help", "Read the manual. Begin with `offsite help tutorial`."),
    },
}
_MODULES = {name: module for group in COMMANDS.values() for name, (module, _) in group.items()}
# What other tools call them.
_MEANT = {
    "ps": "status list ls jobs runs queue squeue qstat stat history",
    "stop": "cancel kill abort terminate scancel qdel halt",
    "run": "submit launch start train sweep sbatch qsub srun",
    "resume": "restart retry continue requeue move",
    "hold": "salloc allocate alloc reserve",
    "rerun": "repeat reproduce clone",
    "compare": "rank table metrics",
    "plot": "curves graph chart",
    "tag": "tags label",
    "show": "info describe inspect why results",
    "logs": "log tail follow cat output",
    "top": "watch monitor dashboard",
    "gpus": "gpu hosts targets nodes sinfo nvidia-smi",
    "usage": "budget cost costs quota spent",
    "pull": "fetch download get",
    "push": "upload send put",
    "rm": "delete remove del",
    "clean": "gc prune cleanup",
    "shell": "ssh bash login connect",
    "doctor": "check test",
    "init": "config configure setup",
    "skill": "skills agent agents",
    "help": "man manual docs",
    "--version": "version",
}


def _next_step(word: str) -> str:
    from offsite.config.text import nearest

    meant = {other: name for name, others in _MEANT.items() for other in others.split()}
    if name := meant.get(word.lower()) or nearest(word, [*_MODULES, *meant]):
        return f"Did you mean `offsite {meant.get(name, name)}`?"
    return "To run a program, put `run` before it. `offsite --help` lists the commands."


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            if ctx.resilient_parsing:
                return None
            raise click.UsageError(f"There is no command {cmd_name!r}. {_next_step(cmd_name)}", ctx)
        module = importlib.import_module(f".commands.{_MODULES[cmd_name]}", __package__)
        return next(c for c in vars(module).values() if isinstance(c, click.Command) and c.name == cmd_name)

    def invoke(self, ctx: click.Context) -> object:
        try:
            status = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:  # click would exit with 1, which could be taken for the job's status
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            return 141
        return status

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, group in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(11), line) for name, (_, line) in group.items()])


@click.group(
    "offsite", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="offsite")
@click.option("--debug", is_flag=True, expose_value=False, callback=set_debug, help="Show requests and tracebacks.")
def offsite() -> None:
    """Run your training command, unchanged, on any GPUs you can reach, and get the results back.

    \b
      offsite run python train.py
      offsite run --on lab --gpus 2 torchrun train.py
    """


def _switch_to_utf8() -> None:
    """Hosts read names and words as UTF-8. Under another locale they would arrive there as other bytes."""
    if sys.getfilesystemencoding() != "utf-8" and "utf8" not in sys._xoptions:
        import ctypes

        # The C library decoded the words, and in locales such as EUC-JP only it can give their bytes back.
        encode = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_char_p)
        bytes_of = encode(("PyUnicode_EncodeLocale", ctypes.pythonapi))
        words = [bytes_of(word, b"surrogateescape") for word in sys.orig_argv[1:]]
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *words])


def _open_closed_streams() -> None:
    """Or the next file to be opened would take a closed one's number, and be read as stdin."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)


def _report_as_json(failure: BaseException) -> None:
    from offsite.config.load import load
    from offsite.shared.errors import OffsiteError, as_error

    from .console import error_value, write_json
    from .json_request import asks_for_json

    if isinstance(failure, click.ClickException):
        context = getattr(failure, "ctx", None)
        hint = f"See `{context.command_path if context else 'offsite'} --help`."
        failure = OffsiteError(failure.format_message(), "", hint, "usage")
    elif isinstance(failure, click.Abort | KeyboardInterrupt):
        failure = OffsiteError("offsite was interrupted.", "", "`offsite ps` shows what is live.", "interrupted")
    if asks_for_json(offsite, sys.argv[1:], lambda: load().job_names):
        try:
            write_json(error_value(as_error(failure)))
        except OSError:  # stderr has it, and the exit status must stay
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def main() -> None:
    _open_closed_streams()
    _switch_to_utf8()
    # Imports make no garbage, yet looking for it among them, now and at exit, is a tenth of a short command's time.
    gc.set_threshold(50_000)
    sys.setswitchinterval(0.0005)  # or a thread that talks to a host waits 5 ms after each system call, during imports
    invocation = Invocation()
    failure: BaseException | None = None
    try:
        status = offsite.main(obj=invocation, prog_name="offsite", standalone_mode=False, windows_expand_args=False)
    except click.ClickException as error:
        error.show()
        status, failure = error.exit_code, error
    except (click.Abort, KeyboardInterrupt) as error:
        status, failure = 130, error
    except Exception as error:
        from .console import print_error

        status, failure = print_error(error), error
    if failure and "--json" in sys.argv:
        _report_as_json(failure)
    invocation.finish()
    gc.freeze()
    sys.exit(status or 0)
