"""Requests that get inside a run."""

import collections
import contextlib
import os
import re
import stat
import subprocess
from typing import Deque, Dict, List, Optional, Tuple

from offsite.agent.exec_server import ENDED, GREETING, LEAVE_SECONDS, has_ended, is_ending
from offsite.agent.results.listing import results_or_archive
from offsite.agent.schedulers import scheduler_of
from offsite.agent.schedulers.batch.job_script import in_login_shell
from offsite.shared import host
from offsite.shared.errors import BusyError, OffsiteError, decode_error
from offsite.shared.records import run_folder
from offsite.shared.records.run_folder import Attempt
from offsite.shared.relay import ExecOptions, Message, in_background, read_message
from offsite.shared.schema import RunRef
from offsite.shared.wire import FrameWriter

from .server import ClientGone, Session, request

CHUNK = 2**20
# srun would take these for its options, or for facts about the job that it joins.
_SRUN_VARIABLE = re.compile(r"SRUN_|SLURM_(?!CONF|CLUSTERS$|JWT$)")


@request
def execute(
    session: Session[Message], *, ref: Optional[RunRef], node: int, ended: bool, options: ExecOptions
) -> Optional[int]:
    """Starts an exec server on the run's node, or here if it has `ended`, and passes frames both ways.

    Takes the whole channel.
    """
    session.require_installed()
    words, job = host.agent_command("offsite.agent.exec_server"), None
    attempt = run_folder.locate(session.root, ref).latest() if ref else None
    if attempt:
        words = _to_folder(attempt, words) if ended else _to_node(attempt, node, words)
        job = (attempt.run.path, attempt.number, node)
    env = {name: value for name, value in os.environ.items() if not _SRUN_VARIABLE.match(name)}
    pipe = subprocess.PIPE
    process = subprocess.Popen(words, env=env, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
    assert process.stdin and process.stdout and process.stderr
    writer = FrameWriter(process.stdin)
    stderr_tail: Deque[bytes] = collections.deque(maxlen=6)
    listener = in_background(lambda: stderr_tail.extend(process.stderr or ()))
    in_background(lambda: _pass_on(session, process, writer, {"start": options, "job": job}))
    try:
        # A profile or a site's prolog may print first.
        while process.stdout.readline(4096) not in (GREETING, b""):
            pass
        while True:
            message, blob = read_message(process.stdout)
            if "error" in message:
                raise decode_error(message["error"])
            if "exit" in message:
                return message["exit"]
            session.send(message, blob)
    except EOFError:
        listener.join(1)
        if attempt and not ended and is_ending(attempt):
            raise has_ended(attempt) from None
        evidence = b"".join(stderr_tail).decode("utf-8", "replace")
        if ended:
            hint = "Check that `bash -l` starts on the host."
            raise OffsiteError("The session in the run's folder broke off.", evidence, hint, "no_way_in") from None
        hint = "Check that the run is still live, and that the site lets you join a job with srun or ssh."
        raise OffsiteError("There is no way to the run's node.", evidence, hint, "no_way_in") from None
    finally:
        with contextlib.suppress(OSError, ValueError):
            writer.write({"leave": True})
        process.stdout.close()
        _wait_or_terminate(process)


def _to_node(attempt: Attempt, node: int, words: List[str]) -> List[str]:
    if attempt.end():
        raise has_ended(attempt)
    return scheduler_of(attempt.spec).join_command(attempt, node, words, terminal=False)


def _to_folder(attempt: Attempt, words: List[str]) -> List[str]:
    """Under a scheduler, the job had a login shell's variables."""
    if not attempt.end():
        raise BusyError(f"{attempt.spec['name']} has just been resumed.", "", "Try again.", "run_changed")
    words = [*words, ENDED]
    scheduler = scheduler_of(attempt.spec)
    return in_login_shell(words, "") if scheduler.is_on_cluster and scheduler.uses_login_shell else words


def _pass_on(
    session: Session[Message], process: "subprocess.Popen[bytes]", writer: FrameWriter, first: Message
) -> None:
    assert process.stdin
    with contextlib.suppress(ClientGone, OSError), process.stdin:
        writer.write(first)
        for item, blob in session.items():
            writer.write(item, blob)
    _wait_or_terminate(process)


def _wait_or_terminate(process: "subprocess.Popen[bytes]") -> None:
    """It ends by itself, unless srun or ssh is still waiting to reach the node."""
    try:
        process.wait(3 * LEAVE_SECONDS)
    except subprocess.TimeoutExpired:
        process.terminate()


@request
def events(session: Session[Tuple[str, int]], *, ref: RunRef, have: Dict[str, int]) -> None:
    """Streams what the run's TensorBoard files hold beyond the sizes in `have`, by path and offset."""
    folder = run_folder.locate(session.root, ref)
    if folder.top().moved():
        raise OffsiteError("It has moved to another host.", code="moved")
    source = results_or_archive(folder.latest().spec, folder.path, everything=True)
    for path in (path for path in source.entries if "tfevents" in path.rpartition("/")[2]):
        offset = have.get(path, 0)
        with contextlib.suppress(OSError):  # removed meanwhile
            status = os.stat(source.locate(path))
            if not stat.S_ISREG(status.st_mode) or status.st_size <= offset:
                continue
            with open(source.locate(path), "rb", buffering=0) as file:
                file.seek(offset)
                for data in iter(lambda: file.read(CHUNK), b""):
                    session.send((path, offset), data)
                    offset += len(data)
