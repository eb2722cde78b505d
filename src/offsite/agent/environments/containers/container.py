"""A job in a container, whichever tool runs it.

Folders have the same path inside as outside. The variables travel in an owner-only script, which is the container's
first process and deletes itself, so they reach neither a command line nor the engine's records.
"""

import os
import re
from shlex import quote
from typing import Dict, List, Optional, Sequence

from offsite.agent.environments.base import (
    ExecCommand,
    container_listing,
    container_record,
    container_scripts,
    stacks_folder,
)
from offsite.agent.environments.builder import EnvironmentBuilder
from offsite.agent.environments.cache import cache_folder
from offsite.agent.environments.packages import guess_python, listing_line
from offsite.shared import files, host, nvidia, paths, processes
from offsite.shared.compat import TypedDict
from offsite.shared.errors import OffsiteError
from offsite.shared.paths import copy_top
from offsite.shared.records.run_folder import Attempt
from offsite.shared.tools import Reply, run_tool

from .engines import ENGINES, ContainerSpec, Engine, choose_engine

MARKER = "OFFSITE_CONTAINER"
FROM_THE_HOST = re.compile(r"(?i)(https?|no|all)_proxy|TERM|TZ|PIP_(EXTRA_)?INDEX_URL")
# The shell stays as process 1, to reap orphans and so that the command's signals have their usual effect.
# It outlasts a scheduler's SIGTERM, or the container would end while the command is saving.
START = """rm -f "$0"
trap : TERM
{exports}
cd {cwd} || exit 125
{before}
{command}
exit $?
"""

_shells: Dict[str, Optional[int]] = {}


class ContainerRecord(TypedDict):
    engine: str
    tool: List[str]


class ContainerBuilder(EnvironmentBuilder):
    """Its `env` is what is added to the image's variables. `on_host` finds the tool and the image."""

    in_container = True

    def __init__(self, on_host: EnvironmentBuilder) -> None:
        super().__init__(on_host.request, on_host.keys)
        context, variables = self.context, self.request.variables
        self.engine = choose_engine(on_host)
        # The job's variables are not for the tool: its HOME or PATH would mislead it.
        not_the_jobs = {name: value for name, value in on_host.env.items() if name not in variables}
        self._host_env = {**self.inherited, **not_the_jobs, **self.engine.tool_variables(self)}
        self.image, identity = self.engine.obtain_image(on_host, self.keys["image"] or "")
        self.inputs = [os.uname().machine, identity]
        self.facts = {"image": self.image, "tool": self.engine.name}
        self._label = label_of(context.attempt) if context else "offsite-" + files.unique_word()
        self._folder = container_scripts(context.attempt) if context else self.request.temporary + "/start"
        home, user = paths.container_home(self.spec["scratch"], self.spec["project"]), host.user_name(os.getuid())
        self._mounts = self._find_mounts(home)
        if context and self.request.may_build:
            record: ContainerRecord = {"engine": self.engine.name, "tool": self.engine.tool}
            files.replace_json(container_record(context.attempt), record)
        kept = {name: value for name, value in on_host.env.items() if FROM_THE_HOST.fullmatch(name)}
        # The image has no account for the user, and libraries then look at these.
        self.env = self._with_gpus({"HOME": home, "USER": user, "LOGNAME": user, **kept, **variables})

    def _with_gpus(self, env: Dict[str, str]) -> Dict[str, str]:
        unmasked = {name: value for name, value in env.items() if name != nvidia.MASK}
        return {**unmasked, **self.engine.gpu_variables(self)}

    def _find_mounts(self, home: str) -> List[str]:
        spec, context = self.spec, self.context
        writable = [cache_folder(spec["scratch"]), home, self._folder]
        for folder in writable:
            files.make_private_folder(folder)
        writable += [copy_top(context.attempt.spec), spec["output"]] if context else [self.request.temporary]
        writable += [spec["work"]] if spec["in_place"] else []
        writable += spec["data"].values() if context else []  # read-only files, but for LMDB's lock
        writable += [stacks_folder(context.attempt)] if context else []
        mounts = {path: (path, path, "") for path in sorted(writable) if os.path.exists(path)}
        for text in self.keys["mounts"]:
            source, _, rest = text.partition(":")
            target, _, options = ("", "", rest) if rest in ("ro", "rw") else rest.partition(":")
            source = self.locate(source)
            if os.path.exists(source):
                target = os.path.normpath(os.path.join(spec["work"], target or source))
                mounts[target] = source, target, options
            elif context:  # Docker would make it, as root
                hint = "Make it, or correct `mounts`."
                raise OffsiteError(f"There is no {source} to mount.", "mounts: " + text, hint, "no_mount")
        for source, _, _ in mounts.values():
            if ":" in source or ("," in source and self.engine.splits_on_commas):
                fact = f"{self.engine.name} cannot mount {source}."
                raise OffsiteError(fact, "the path holds a colon or a comma", "Choose another folder.", "no_mount")
        return [":".join(filter(None, mounts[target])) for target in sorted(mounts)]

    def _script(self, words: Sequence[str], env: Dict[str, str], cwd: str, before: str = "") -> str:
        # What the tool sets for itself is put back as the job has it outside.
        own = self.engine.own_variables
        env = {**{name: self.inherited[name] for name in own if name in self.inherited}, **env}
        names = [name for name in env if re.fullmatch(r"[A-Za-z_]\w*", name) and name != "HOSTNAME"]
        lines = ["unset " + " ".join(own)] if own else []
        exports = "\n".join(lines + [f"export {name}={quote(env[name])}" for name in names])
        command = " ".join(map(quote, words))
        if list(words[:2]) == ["bash", "-c"]:
            command = '"$(command -v bash || echo sh)"' + command[len("bash") :]
        path = os.path.join(self._folder, files.unique_word() + ".sh")
        files.make_private_folder(self._folder)
        text = START.format(exports=exports, cwd=quote(cwd), before=before, command=command)
        files.write_new(path, os.fsencode(text), sync=False)
        return path

    def _start(self, script: str, terminal: bool = False, is_job: bool = False) -> ExecCommand:
        name = self._label if is_job else self._label + "-" + files.unique_word()[:6]
        container = ContainerSpec(self.image, name, self._label, self._mounts, ["/bin/sh", script], terminal)
        return ExecCommand(self.engine.run_words(self, container), self._host_env)

    def run(self, words: Sequence[str], cwd: str = "/", capture: bool = False, **variables: str) -> Reply:
        return self.execute(self._start(self._script(words, {**self.env, **variables}, cwd)), cwd, capture)

    def wrap(self, words: Sequence[str], variables: Dict[str, str], terminal: bool = False) -> ExecCommand:
        env, cwd = self._with_gpus(super().wrap(words, variables).env), self.spec["cwd"]
        if self.request.may_build:
            # Nothing outside can run the container's Python, and a second container would take far longer.
            attempt = self.context.attempt if self.context and self.spec["rank"] == 0 else None
            listing = listing_line(guess_python(words, env), container_listing(attempt)) if attempt else ""
            return self._start(self._script(words, {**env, MARKER: self._label}, cwd, listing), terminal, is_job=True)
        script = self._script(words, env, cwd)
        joining = self.engine.join_words(self._label, ["/bin/sh", script], terminal)
        return ExecCommand(joining, self._host_env) if joining else self._start(script, terminal)

    def start_failure(self, reply: Reply) -> OffsiteError:
        hint = "Check `container_args` and `mounts`. The image needs /bin/sh and env."
        if re.search(nvidia.RUNTIME_FAILURE, reply.stderr):
            hint = nvidia.RUNTIME_HINT
        return OffsiteError(f"{self.engine.name} could not start {self.image}.", reply.stderr, hint, "container_failed")


def label_of(attempt: Attempt) -> str:
    return "offsite-{}-{}-{}".format(attempt.spec["id"], attempt.number, re.sub(r"[^\w.-]", "", host.hostname()))


def _recorded_engine(attempt: Attempt) -> Optional[Engine]:
    record: Optional[ContainerRecord] = files.read_cache(container_record(attempt))
    return ENGINES[record["engine"]](record["tool"]) if record else None


def inner_processes(attempt: Attempt) -> List[int]:
    label, known = label_of(attempt), processes.table()
    inside = set(processes.marked({MARKER: label})) & set(known)
    tops = [known[pid] for pid in inside if known[pid].parent not in inside]
    if not tops:  # not started yet, or root's, whose variables cannot be read
        engine = _recorded_engine(attempt)
        _shells[label] = _shells.get(label) or (engine.first_process(label) if engine else None)
        tops = processes.children(known, _shells[label] or -1)
    # Orphans are adopted by the same shell as the command, which is the oldest.
    return [top.pid for top in sorted(tops, key=lambda top: (int(top.born), top.pid))[:1]]


def signal_roots(attempt: Attempt, pids: List[int], number: int) -> None:
    """The user may not signal root's processes, but may have it done from inside."""
    engine, inner = _recorded_engine(attempt), []
    for pid in pids:
        try:
            os.kill(pid, 0)
        except PermissionError:
            inner += re.findall(r"(?m)^NSpid:\s+\d+\s.*?(\d+)$", files.text_or_empty(f"/proc/{pid}/status"))
        except ProcessLookupError:
            continue
    script = "kill -{} {}".format(int(number), " ".join(inner))
    words = engine.join_words(label_of(attempt), ["/bin/sh", "-c", script], False) if engine and inner else None
    if words:
        run_tool(words, 30)


def clean_up(attempt: Attempt) -> None:
    engine = _recorded_engine(attempt)
    failure = engine.remove_containers(label_of(attempt)) if engine else None
    files.remove_tree(container_scripts(attempt))
    if failure:
        attempt.note(f"The container {label_of(attempt)} may be left on {host.hostname()}: {failure}")
    else:
        files.remove(container_record(attempt))
