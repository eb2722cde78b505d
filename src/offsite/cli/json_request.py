"""Whether a command line asks offsite for JSON. It may be one that click refuses, so its words are read here."""

import shutil
from collections.abc import Callable, Collection

import click

from offsite.config.text import nearest
from offsite.shared.errors import OffsiteError


def asks_for_json(root: click.Command, args: list[str], job_names: Callable[[], Collection[str]]) -> bool:
    """Not if --json is an option's value, follows `--`, or belongs to the command that `run` or `exec` is given."""
    command, words, rest = root, list[str](), iter(enumerate(args))
    for at, word in rest:
        if word in ("--", "--json"):
            return word == "--json"
        if word.startswith("-"):
            if _takes_value(command, word) and args[at + 1 : at + 2] != ["--"]:
                next(rest, None)
        elif isinstance(command, click.Group):
            context = click.Context(command, resilient_parsing=True)
            command = command.get_command(context, word) or click.Command(None)
        else:
            words.append(word)
            if command.name == "exec" and len(words) > 1 - any(each.startswith("--vm") for each in args[:at]):
                return False
            if command.name == "run" and len(words) == 1 and not _is_job(word, args[at + 1 :], job_names):
                return False
    return False


def _takes_value(command: click.Command, word: str) -> bool:
    """A misspelt option is taken for the one that it resembles."""
    options = {flag: each for each in command.params if isinstance(each, click.Option) for flag in each.opts}
    flag = word if word in options or "=" in word or not word.startswith("--") else nearest(word, options)
    return flag in options and not options[flag].is_flag


def _is_job(word: str, following: list[str], job_names: Callable[[], Collection[str]]) -> bool:
    try:
        return word in job_names()
    except OffsiteError:  # the file that would say is broken
        return not ({"/", "."} & set(word) or shutil.which(word)) and "".join(following[:1]).startswith("-")
