"""Runs a user's program, which checks its own results."""

import textwrap

from lab import BOARD, gate

PRELUDE = f"""
import contextlib, json, os, pathlib, signal, threading, time, warnings
import offsite

HELD = {gate()!r}

def held(name):
    return HELD.replace("{BOARD}/go", "{BOARD}/" + name)

def open_gate(name="go"):
    pathlib.Path("{BOARD}", name).touch()

def refusal(call, *arguments, **keys):
    try:
        call(*arguments, **keys)
    except offsite.OffsiteError as error:
        return error.code

@contextlib.contextmanager
def said():
    notices = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield notices
    notices += [str(each.message) for each in caught if each.filename == "<string>"]
"""


def program(text):
    return PRELUDE + textwrap.dedent(text)


def run_program(client, text, **options):
    return client.python(program(text), timeout=250, **options).check()
