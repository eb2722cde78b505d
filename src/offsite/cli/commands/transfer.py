"""`pull` and `push`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import click

from offsite.channel.endpoint import Endpoint
from offsite.cli.common import client, command, completer, json_option, on_option, run_argument, size, workspace
from offsite.cli.console import Console, print_error, print_json, say
from offsite.operations.inputs import data
from offsite.operations.results.pull import Pull, Pulled
from offsite.operations.results.results_folder import holds_results
from offsite.operations.runs import find
from offsite.operations.runs.pulled import RECORD_FOLDER, select_any
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.text import format_size, plain

bwlimit_option = click.option("--bwlimit", metavar="SIZE", callback=size, help="At most this much a second: 20MB.")
dry_run_option = click.option("--dry-run", is_flag=True, help="List the files that would travel, and change nothing.")


def _print_path(path: str | Path) -> None:
    """As the bytes that it has on disk, so that `$(offsite pull ...)` also works for a name that is not UTF-8."""
    pieces = re.split("([\udca0-\udcff]+)", str(path))
    click.echo(b"".join(os.fsencode(piece if number % 2 else plain(piece)) for number, piece in enumerate(pieces)))


def _amount(files: int, length: int) -> str:
    return f"{files:,} file{'s' * (files != 1)} ({format_size(length)})"


@command("pull")
@run_argument()
@click.option("--to", type=click.Path(file_okay=False, path_type=Path), help="Default: offsite-results/RUN.")
@click.option("--latest", metavar="GLOB", help="Fetch only the newest file or folder that matches, and print its path.")
@click.option("--code", is_flag=True, help="Fetch the code that it ran, uncommitted edits included. Needs --to.")
@bwlimit_option
@on_option
@dry_run_option
@json_option
def pull(
    name: str | None,
    to: Path | None,
    latest: str | None,
    code: bool,
    bwlimit: int | None,
    on: str | None,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Bring home the results of a run or a sweep, or with HOST:PATH any file or folder.

    Only what has changed travels. A local edit is never overwritten, and pulling from a live run is safe.
    """
    client().options.dry_run = dry_run
    fetch = Pull(Console(), to and to.expanduser(), latest, bwlimit, dry_run)
    host, colon, path = (name or "").partition(":")
    # A W&B name may hold a time, as in lr3_12:00:00.
    is_path = colon and host and not re.search(r"\d:\d\d(?:[:_ -]\D|:\d\d|$)", name or "")
    if code:
        if latest or (is_path and not os.path.isdir(name or "")):
            raise click.UsageError("--code fetches a run's code, so it takes neither --latest nor HOST:PATH.")
        return _pull_code(name, fetch, on, as_json)
    if is_path:
        endpoint, *others = data.endpoints_of(workspace(), host)
        if others:
            raise UsageError(f"{host} has several hosts.", "", f"Name one, such as {endpoint.host}:{path}", "ambiguous")
        names, live, pulled = [f"{host}:{path}"], [False], [fetch.path(client(), endpoint, path or "~")]
    else:
        runs = [find.select_one(workspace(), name, on)] if latest else find.select(workspace(), name, on)
        names, live = [run.name for run in runs], [not run.status["ended"] for run in runs]
        pulled = fetch.runs(runs)
    if as_json:
        values = [_report(each, one, dry_run) for each, one in zip(names, pulled, strict=True)]
        is_sweep = len(values) > 1 or (not colon and "/" in names[0] and "/" not in (name or ""))
        print_json(values if is_sweep else values[0])
    else:
        _print_summary(pulled, dry_run)
    return 125 if any(one.failures(is_live) for one, is_live in zip(pulled, live, strict=True)) else 0


@command("archive")
@run_argument(required=True)
@on_option
@json_option
def archive(name: str, on: str | None, as_json: bool) -> None:
    """Finish the copy of an ended run or sweep in its s3:// archive, or give a live one today's credentials.

    Runs archive themselves. This is for when the store was away at the end, or the credentials expire.
    """
    from offsite.cli.summary import as_value
    from offsite.operations.runs.control import save_to_bucket

    runs = list(map(save_to_bucket, find.select(workspace(), name, on, exact=True)))
    if as_json:
        print_json(as_value(runs, name))
    for run in runs:
        done = "is complete in" if run.status["ended"] else "has fresh credentials for"
        say(plain(f"{run.name} {done} {run.status['_bucket']}."))


def _pull_code(name: str | None, fetch: Pull, on: str | None, as_json: bool) -> int:
    from offsite.operations.history.restore_code import restore_code

    if not fetch.to:
        raise click.UsageError("Say where the code goes: --code --to DIR.")
    runs = select_any(workspace(), [name], on, fetch.reporter) if name else find.select(workspace(), None, on)
    pulled = restore_code(runs, fetch.to, fetch.reporter, fetch.bwlimit, fetch.dry_run)
    if as_json:
        print_json(_report(runs[0].name if len(runs) == 1 else runs[0].name.partition("/")[0], pulled, fetch.dry_run))
    else:
        _print_summary([pulled], fetch.dry_run)
    return 125 if pulled.problems else 0


def _report(name: str, pulled: Pulled, dry_run: bool) -> dict[str, object]:
    report = {"name": name, **pulled._asdict(), "folder": str(pulled.folder), "path": pulled.path and str(pulled.path)}
    return {key: value for key, value in report.items() if key != "paths" or dry_run}


def _print_summary(pulled: list[Pulled], dry_run: bool) -> None:
    folder = os.path.commonpath([one.folder for one in pulled])
    files, length = sum(one.files for one in pulled), sum(one.bytes for one in pulled)
    if dry_run:
        for one in pulled:
            for path in one.paths:
                _print_path(os.path.relpath(one.folder / path, folder))
        say(f"{_amount(files, length)} would be fetched into {plain(folder)}.")
    elif files or any(holds_results(one.folder) for one in pulled):
        say(f"Fetched {_amount(files, length)}." if files else "Nothing new to fetch.")
        _print_path(pulled[0].path or folder)
    elif not any(one.problems for one in pulled):
        has_record = os.path.isdir(record := os.path.join(folder, RECORD_FOLDER))
        say("There are no results." + f" The record is in {plain(record)}." * has_record)


@command("push")
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--on", metavar="TARGET", shell_complete=completer("targets"), help="A host, or each host of a target.")
@click.option(
    "--to", metavar="PATH", help="The copy's path. Default: its name in the home folder, or in `scratch`/pushed."
)
@bwlimit_option
@dry_run_option
@json_option
def push(path: Path, on: str | None, to: str | None, bwlimit: int | None, dry_run: bool, as_json: bool) -> int:
    """Copy a file or a folder to a target, or without --on to a folder that is mounted here.

    Only what has changed travels, an interrupted copy resumes, and nothing is deleted.
    """
    if on is None and to is None:
        raise click.UsageError("Say where: --on TARGET, or --to a mounted folder.")
    client().options.dry_run = dry_run
    endpoints: Sequence[Endpoint | None] = data.endpoints_of(workspace(), on) if on else [None]
    values: list[dict[str, object]] = []
    status = 0
    for endpoint in endpoints:
        host = endpoint.host if endpoint else None
        try:
            copy, done = data.push(client(), path.expanduser(), endpoint, to, Console(), bwlimit, dry_run)
        except OffsiteError as error:
            if len(endpoints) == 1 or isinstance(error, UsageError):
                raise
            status = print_error(error)
            values.append({"host": host, "error": str(error)})
            continue
        detail = {"paths": done.paths} if dry_run else {"sent": done.sent}
        values.append({"host": host, "error": None, "to": copy, "files": done.files, "bytes": done.bytes, **detail})
        where = f"{host}:{copy}" if endpoint and not endpoint.is_local else copy
        amount = _amount(done.files, done.bytes)
        if dry_run:
            say(f"{amount} would be copied to {plain(where)}.")
        else:
            say(f"Copied {amount}; {format_size(done.sent)} travelled." if done.files else "Nothing has changed.")
        for line in [] if as_json else done.paths if dry_run else [where]:
            _print_path(line)
    if as_json:
        print_json(values if len(values) > 1 else values[0])
    return status
