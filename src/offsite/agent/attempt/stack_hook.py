"""Has each Python of a job write its stacks to a file of its own when it gets a signal.

faulthandler does that inside the signal's handler, so it works while a thread holds the GIL, and needs no ptrace.
"""

import os
import re
import signal
from typing import List

from offsite.agent.environments.base import stacks_folder
from offsite.shared import files
from offsite.shared.records.run_folder import Attempt

# A real-time signal, away from the ends of the range, which libraries take. macOS has none.
SIGNAL = int(getattr(signal, "SIGRTMAX", 0) and signal.SIGRTMAX - 9) or int(getattr(signal, "SIGINFO", 0))
RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    *("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)

# Every Python of the job runs this, even Python 2. The file's name holds in a container too, where ids differ.
_SITECUSTOMIZE = f"""\
# From offsite, for --stall.
import os, sys

def register(folder):
    import atexit, faulthandler
    pid, born = os.getpid(), ""
    if os.path.exists("/proc/self/stat"):
        with open("/proc/self/stat", "rb") as stat:
            born = stat.read().rpartition(b")")[2].split()[19].decode()
    path = "%s/%d-%s" % (folder, pid, born)
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o644)
    numbers = ["%s=%d" % (name, int(os.environ[name]))
               for name in {RANK_VARIABLES!r} if os.environ.get(name, "").isdigit()]
    os.write(file, " ".join(["descriptor=%d" % file] + numbers).encode() + b"\\n")
    faulthandler.register({SIGNAL}, file, all_threads=True)

    def forget():
        try:
            if os.getpid() == pid:
                os.unlink(path)
        except OSError:
            pass
    atexit.register(forget)

here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
try:
    register(here)
except Exception:
    pass
# On to the one that this one hides. If there is none, Python expects the ImportError.
this = sys.modules.pop("sitecustomize")
import sitecustomize
"""
_VALUE = r"""(?=[^\s;&|])(?!""|'')(?!\S*\$\{?PYTHONPATH)"""  # one that is not empty, and drops what was there
_SETS_PATH = re.compile(r"(?m)((?:^|[;&|(])\s*(?:export\s+|env\s+)?(?:\w+=[^\s;&|]*\s+)*PYTHONPATH=)" + _VALUE)


def install(attempt: Attempt) -> str:
    """Returns the folder that must come first in the job's PYTHONPATH."""
    folder = stacks_folder(attempt)
    files.make_private_folder(folder)
    files.replace_bytes(os.path.join(folder, "sitecustomize.py"), _SITECUSTOMIZE.encode(), sync=False)
    return folder


def kept_on_path(words: List[str], folder: str) -> List[str]:
    """For a command such as `PYTHONPATH=. python train.py`."""
    if words[:2] == ["bash", "-c"] and len(words) > 2 and re.fullmatch(r"[\w/.+@-]+", folder):
        return [*words[:2], _SETS_PATH.sub(rf"\1{folder}:", words[2]), *words[3:]]
    for index, word in enumerate(words[1:] if words[0] == "env" else [], 1):
        name, equals, value = word.partition("=")
        if name == "PYTHONPATH" and value:
            return [*words[:index], f"{name}={folder}:{value}", *words[index + 1 :]]
        if not equals:
            break
    return words
