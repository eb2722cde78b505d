"""Names for runs and for their commands, and what tells trials apart."""

import os
import re
from collections import Counter

from offsite.shared.calls import is_call
from offsite.shared.commands.words import split_command as split_command
from offsite.shared.errors import UsageError
from offsite.shared.schema import Command

ADJECTIVES = """
amber bold brave bright brisk calm clear clever cool cosy crisp deft eager early fair fancy fast fine firm fond free
fresh gentle glad golden grand green happy hardy jolly keen kind light lively lucky merry mild neat nimble noble plain
proud quick quiet rapid rosy royal sharp shiny silver sleek smart smooth snowy solid steady sunny swift tidy vivid
warm wild wise witty
"""
ANIMALS = """
badger bear beaver bison camel cobra crab crane crow deer dingo dove duck eagle falcon ferret finch fox frog gecko
goat goose hare hawk heron horse ibis koala lark lemur lion llama lynx magpie marten mole moose moth mouse newt otter
owl panda parrot puffin puma rabbit raven robin salmon seal shark sloth swan tapir tiger toad trout turtle walrus
whale wolf yak zebra
"""
NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
PYTHON = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate")


def new_id() -> str:
    return os.urandom(8).hex()


def new_name(is_one_of_many: bool = False) -> str:
    """Two digits are easy to type, but among a thousand runs two would have the same name."""
    first, second, number = os.urandom(3)
    adjectives, animals = ADJECTIVES.split(), ANIMALS.split()
    ending = new_id()[:6] if is_one_of_many else number % 90 + 10
    return f"{adjectives[first % len(adjectives)]}-{animals[second % len(animals)]}-{ending}"


def check_name(name: str) -> str:
    if not NAME.fullmatch(name):
        hint = "Use up to 64 letters, digits, dots, dashes and underscores, beginning with a letter or a digit."
        raise UsageError(f"{name[:80]!r} cannot be a run's name.", "", hint, "bad_name")
    return name


def command_name(command: Command) -> str:
    """What a person would call it: `src.train.bc` for `python -m src.train.bc`, `train` for `python train.py`."""
    if is_call(command):
        return command[-1]
    words = [word for word in split_command(command) if not re.match(r"\w+=", word)] or ["command"]
    start = next((at for at, word in enumerate(words) if PYTHON.fullmatch(os.path.basename(word))), None)
    if start is None:
        is_script = words[0] in ("bash", "sh") and len(words) > 1 and not words[1].startswith("-")
        return os.path.basename(words[is_script])[:80]
    for previous, word in zip(words[start:], words[start + 1 :], strict=False):
        if previous in ("-m", "--module") and not word.startswith(("torch.distributed.", "-")):
            return word[:80]
        if word.endswith(".py"):
            return os.path.basename(word).removesuffix(".py")[:80]
        if word == "-c":
            break
    return os.path.basename(words[start])


def varying_keys(settings: list[dict[str, str]]) -> list[str]:
    counts = Counter(pair for each in settings for pair in each.items())
    return list(dict.fromkeys(key for (key, _), count in counts.items() if count < len(settings)))
