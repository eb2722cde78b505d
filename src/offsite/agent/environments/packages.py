"""Which Python a command seems to use, and the packages that it has installed."""

import os
import re
import shlex
from typing import Dict, List, NamedTuple, Optional, Sequence

from offsite.shared.history import Packages

PYTHON = re.compile(r"(?:python|pypy)[\d.]*t?")
LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
# For any Python. It reads the names of folders and imports nothing, so it takes little longer than Python's own start.
LISTER = r"""
import os, sys
def text(*steps):
    try:
        return open(os.path.join(*steps), "rb").read(4096).decode("ascii", "ignore")
    except EnvironmentError:
        return ""
def say(name, version):
    sys.stdout.write("\noffsite\t%s\t%s\n" % (name, version))
say("python", sys.version.split()[0])
for top in filter(os.path.isdir, filter(None, sys.path + [os.path.join(sys.prefix, "conda-meta")])):
    sys.stdout.write("\nfolder\t%r\t%s\n" % (os.stat(top).st_mtime, top))
    for item in sorted(os.listdir(top)) if os.access(top, os.R_OK) else []:
        stem, kind = os.path.splitext(item)
        name, version = (stem.split("-") + [""])[:2]
        if kind == ".egg-info":
            say(name, version or text(top, item, "PKG-INFO").partition("\nVersion: ")[2].split("\n")[0])
        elif kind == ".dist-info":
            commit = text(top, item, "direct_url.json").partition('"commit_id"')[2].split('"')[1:2]
            say(name, " ".join([version] + [each[:12] for each in commit]))
        elif kind == ".json" and top.endswith("conda-meta") and stem.count("-") > 1:
            say("conda:" + stem.rsplit("-", 2)[0], stem.rsplit("-", 2)[1])
say("", sys.executable)
"""


class Guess(NamedTuple):
    pythons: List[str]  # names or paths, of which the first that exists counts
    program: Optional[str]  # the one that the command starts, unless it is a shell's to work out

    @property
    def is_certain(self) -> bool:
        name = os.path.basename(self.program or "")
        return bool(PYTHON.fullmatch(name)) or name in LAUNCHERS


def guess_python(command: Sequence[str], env: Dict[str, str]) -> Guess:
    words, is_plain = list(command), True
    if len(words) == 3 and words[:2] == ["bash", "-c"]:
        is_plain = not re.search(r"[;\n]|(?<!>)&(?!>)|PATH=|^\s*\S*[$~(]", words[2].strip())
        try:
            words = shlex.split(re.sub(r"[;&|]", " ", words[2]), comments=True)
        except ValueError:
            words = []
        words = [word for word in words if not re.match(r"\w+=", word)]
    # The last is the likeliest, as in `python3 -m venv v && v/bin/python train.py`.
    pythons = [word for word in reversed(words) if PYTHON.fullmatch(os.path.basename(word))]
    if is_plain and words and PYTHON.fullmatch(os.path.basename(words[0])):
        return Guess(words[:1], words[0])
    venvs = [word[: -len("/bin/activate")] for word in reversed(words) if word.endswith("/bin/activate")]
    if words[:2] == ["uv", "run"]:
        venvs.append(env.get("UV_PROJECT_ENVIRONMENT", ".venv"))
    beside = [os.path.dirname(words[0]) + "/python"] if words and "/bin/" in words[0] else []
    named = [*beside, *(venv + "/bin/python" for venv in venvs), *pythons, "python3", "python"]
    return Guess(named, words[0] if is_plain and words else None)


def listing_line(guess: Guess, file: str) -> str:
    """Shell text that writes what LISTER prints to a file, and cannot fail."""
    pythons, lister = " ".join(map(shlex.quote, guess.pythons)), shlex.quote(LISTER)
    listing = f'for python in {pythons}; do "$python" -c {lister} && break; done'
    return f"({listing} >{shlex.quote(file)}) 2>/dev/null </dev/null"


def folders_in(printed: str) -> Dict[str, float]:
    """Those that were listed, and when each had last changed."""
    return {top: float(time) for time, top in re.findall(r"(?m)^folder\t([\d.]+)\t(.*)$", printed)}


def read_listing(printed: str, guessed: bool) -> Optional[Packages]:
    """None until its last line is there. Of two copies of a package, the first on the import path counts."""
    versions: Dict[str, str] = {}
    for name, version in re.findall(r"(?m)^offsite\t([^\t\n]*)\t(.*)$", printed):
        versions.setdefault(re.sub(r"[-_.]+", "-", name).lower(), version.strip())
    python = versions.pop("", None)
    # conda also lists the Python packages that it has installed.
    own = {name: each for name, each in versions.items() if name.partition("conda:")[2] not in versions}
    return None if python is None else {"python": python, "versions": own, "guessed": guessed}
