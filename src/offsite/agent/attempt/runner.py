"""The process that becomes the job: lays out the work folder, prepares the environment, then execs the command.

It reports to the supervisor in lines of JSON, and waits for a `JobStart`. Being the job's own process, it is stopped
and timed like the job.
"""

import contextlib
import errno
import json
import os
import signal
import socket
import sys
from typing import Dict, List, NoReturn, Optional, Tuple

from offsite.agent import environments
from offsite.agent.results.checkpoints import checkpoint_to_resume
from offsite.agent.runs.spec import bucket_of, marker_of
from offsite.agent.schedulers.base import Allocation
from offsite.shared import files, host, processes
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.compat import TypedDict
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.nvidia import MASK
from offsite.shared.records.endings import end_by_error
from offsite.shared.records.run_folder import Attempt, read_secrets
from offsite.shared.schema import HOLD_COMMAND, End, Given, JobStart
from offsite.shared.tree import snapshots

from . import command

LEAST_FREE_BYTES = 2**20


class RunnerReport(TypedDict, total=False):
    failed: End
    checkpoint: Optional[str]  # it is ready, and would resume from this
    starts: Tuple[List[str], Dict[str, str]]  # the command's words and variables, as it is about to exec them


def become_job(
    attempt: Attempt, allocation: Allocation, pipe: socket.socket, output: int, shares_work: bool
) -> NoReturn:
    """`output` is the log, or a terminal."""
    try:
        _run(attempt, allocation, pipe, output, shares_work)
    except BaseException as error:
        end = end_by_error(as_error(error))
        end["exit_code"] = {"command_not_found": 127, "not_executable": 126}.get(end["reason"])
        pipe.sendall(files.json_bytes(RunnerReport(failed=end)))
    finally:
        os._exit(1)


def _run(attempt: Attempt, allocation: Allocation, pipe: socket.socket, output: int, shares_work: bool) -> None:
    spec = attempt.spec
    _detach(attempt)
    os.environ.update(marker_of(spec, attempt.number))
    notices = command.rescale(attempt, allocation.gpu_count)
    if spec["gpus"] is not None and MASK in {*spec["job"]["env"], *read_secrets(attempt)}:
        notices.append(f"Your {MASK} is ignored, because the GPUs are allocated. Use --gpu-ids.")
    if not shares_work:
        for notice in notices:
            attempt.note(notice)
        _lay_out(attempt)
    try:
        os.chdir(spec["cwd"])
    except OSError as error:
        raise OffsiteError("The job's folder is missing.", str(error), "Check `cwd`.", "no_folder") from None

    inherited = dict(os.environ, PWD=spec["cwd"])
    allocation.adjust(inherited)
    values = command.values_for(spec, attempt.number, allocation.gpu_count)
    if spec["config_text"] is not None and not shares_work:
        escaped = {name: json.dumps(value)[1:-1] for name, value in values.items()}
        files.replace_bytes(command.config_path(spec), fill_text(spec["config_text"], escaped).encode(), sync=False)
    hook = None
    if spec["job"]["stall"]:
        from . import stack_hook

        hook = stack_hook.install(attempt)  # before a container's mounts are chosen
    context = environments.Context(attempt, inherited, allocation.gpu_ids, allocation.gpu_uuids)
    environment = environments.prepare(context, command.variables_for(attempt, values))

    pipe.sendall(files.json_bytes(RunnerReport(checkpoint=checkpoint_to_resume(attempt))))
    start: JobStart = json.loads(pipe.makefile("rb").readline().decode())
    values["checkpoint"] = start["checkpoint"] or ""
    if start["checkpoint"] and spec["job"]["resume_args"] and spec["rank"] == 0:
        attempt.note(f"Resuming from {start['checkpoint']}.")
    changed = (name for name in {*inherited, *os.environ} if inherited.get(name) != os.environ.get(name))
    given: Given = {"values": values, "meeting": start, "adjusted": {name: inherited.get(name) for name in changed}}
    files.replace_json(attempt.file("given.json"), given, sync=False)
    terminal = os.isatty(output)
    own_words = command.words_for(spec, values, start)
    if spec["command"] == HOLD_COMMAND:
        own_words = host.agent_command("offsite.agent.attempt.hold_server", *attempt.arguments)
    words = command.with_srun_if_called(spec, stack_hook.kept_on_path(own_words, hook) if hook else own_words)
    environment.first_on_path = hook
    with contextlib.suppress(OSError):
        files.replace_json(attempt.file("command"), {"words": own_words}, sync=False)
    words, env = environment.wrap(words, command.variables_for(attempt, values, start), terminal)
    pipe.sendall(files.json_bytes(RunnerReport(starts=(own_words, env))))
    _hand_over_streams(output, terminal, spec["job"]["warn_signal"])
    for descriptor in allocation.descriptors:
        os.set_inheritable(descriptor, True)
    _execute(words, env)


def _detach(attempt: Attempt) -> None:
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    os.setsid()
    processes.end_with_parent()
    notes = os.open(attempt.notes, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    for source, descriptor in ((os.open(os.devnull, os.O_RDONLY), 0), (notes, 1), (notes, 2)):
        os.dup2(source, descriptor)


def _lay_out(attempt: Attempt) -> None:
    spec, had_vanished = attempt.spec, False
    if attempt.number > 1:
        from offsite.agent.results import listing

        had_vanished = listing.has_vanished(spec, attempt.run.path)
        if had_vanished:
            attempt.note(f"The work folder {spec['work']} had gone, and is made anew.")
            files.touch(os.path.join(attempt.run.path, listing.UNRESTORED))
    if spec["snapshot"]:
        snapshots.lay_out(spec["store"], spec["snapshot"], spec["work"], attempt.run.path, attempt.note)
        if not spec["job"]["cwd"]:
            os.makedirs(spec["cwd"], exist_ok=True)  # the subfolder may hold no file that was sent
    if spec["data"]:
        from offsite.shared.tree import data

        data.link_data(spec, attempt.note)
    if spec["inputs"]:
        from offsite.agent.results.inputs import link_inputs

        link_inputs(attempt)
    if spec["archive"] and spec["rank"] == 0:
        from offsite.agent.results import listing

        listing.restore(spec, attempt.run.path, attempt.note)
    if bucket_of(spec):
        from offsite.agent.lifecycle import archiving

        archiving.after_lay_out(attempt, had_vanished)
    if had_vanished:
        files.remove(os.path.join(attempt.run.path, listing.UNRESTORED))
    os.makedirs(spec["output"], exist_ok=True)
    free = files.free_bytes(spec["output"])
    if free is not None and free < LEAST_FREE_BYTES:
        raise OSError(errno.ENOSPC, "No space left for results", spec["output"])


def _hand_over_streams(output: int, terminal: bool, warn_signal: Optional[str]) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    for descriptor in (0, 1, 2) if terminal else (1, 2):
        os.dup2(output, descriptor)
    if terminal:
        import fcntl
        import termios

        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    # Python ignores these, and the job would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # As under nohup. A shutdown sends it right after SIGTERM, and it would kill a job that has begun to save.
    if warn_signal != "SIGHUP":  # a shell cannot trap a signal that it was started ignoring
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _execute(words: List[str], env: Dict[str, str]) -> None:
    try:
        os.execvpe(words[0], words, env)
    except OSError as error:
        hint = "Check the spelling, or name the job's environment with `venv`, `conda`, `modules` or `python`."
        problem = command.cannot_run(words[0], env, error, hint)
        if isinstance(error, FileNotFoundError) and os.path.isfile(words[0]) and "/" in words[0]:
            with open(words[0], "rb") as script:
                problem.evidence = "its first line is {!r}".format(script.readline(200).decode("utf-8", "replace"))
            problem.hint = "Name an interpreter that the host has, and save the script with LF line ends."
        raise problem from None
