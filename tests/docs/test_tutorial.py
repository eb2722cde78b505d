"""Follows docs/tutorial.md as its reader does, on a real SSH host, and compares what is printed with the page.

A `console` block holds commands and their output. A block after the words "as `NAME`:" is a file to save.
A `diff` block changes the file that was saved last.
"""

import re
from dataclasses import dataclass
from os.path import relpath

from lab import REPO

PAGE = REPO / "docs/tutorial.md"
BLOCK = re.compile(r"(?:as `(?P<name>[^`]+)`:\n\n)?^```(?P<language>\w*)\n(?P<text>.*?)^```$", re.DOTALL | re.MULTILINE)
# The lab has no package index, so this one command is left to .ci/run, which installs offsite and trains with it.
INSTALL = "pip install .\n"
VARYING = [
    (r"\b[0-9a-f]{16}\b", "ID"),
    (r"\d{4}-\d\d-\d\d \d\d:\d\d", "DATE"),
    (r"(?<= )((\d+m)?\d+s|\d+m)\b *", "TIME "),
    (r"(?m)^ *[~^]+\n", ""),  # What a traceback underlines depends on the host's Python.
]


@dataclass
class File:
    name: str
    text: str


@dataclass
class Command:
    line: str
    output: str


def changed(text, diff):
    for removed, added in re.findall(r"(?m)((?:^-.*\n)+)((?:^\+.*\n)*)", diff):
        old, new = (re.sub(r"(?m)^.", "", lines) for lines in (removed, added))
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def steps(page):
    for block in BLOCK.finditer(page.read_text()):
        if block["name"]:
            yield (file := File(block["name"], block["text"]))
        elif block["language"] == "diff":
            yield (file := File(file.name, changed(file.text, block["text"])))
        elif block["language"] == "console":
            before, *commands = re.split(r"(?m)^\$ ", block["text"])
            assert not before, f"output without a command: {before}"
            yield from (Command(*command.split("\n", 1)) for command in commands)
        else:
            assert block["text"] == INSTALL, f"a block that is neither run nor saved: {block['text']}"


def steady(output):
    for pattern, replacement in VARYING:
        output = re.sub(pattern, replacement, output)
    return output


def follow(page, client, folder, steady=steady):
    """Returns the folder in which the reader ends."""
    for step in steps(page):
        if isinstance(step, File):
            (folder / step.name).write_text(step.text)
            continue
        # Both streams go to stdout, as on a terminal. That leaves stderr to say where a `cd` has led.
        result = client.sh(f"trap 'pwd >&2' EXIT\n{{ {step.line}\n}} 2>&1", cwd=relpath(folder, client.project))
        folder = client.home / relpath(result.stderr.strip(), client.env["HOME"])
        printed = result.stdout.replace(str(client.home), "/home/alice")
        assert steady(printed) == steady(step.output), f"$ {step.line}\n{printed}"
        result.check(1 if " failed: " in step.output else 0)
    return folder


def test_the_tutorial_prints_what_the_page_shows(lab, client):
    lab.add_host("gpu-1", gpus=2, used=False).gpus.occupy(0)
    folder = follow(PAGE, client, client.home)
    assert (folder / "offsite-results/search/01/outputs/model.txt").exists()
