"""A job in a container, whichever tool runs it.

Folders have the same path inside as outside. The variables travel in an owner-only script, which is the container's
first process and deletes itself, so they reach neither a command line nor the engine's records.
"""

import contextlib
import os
import re
from shlex import quote
from typing import Dict, List, Optional, Sequence

from offsite.agent.environments import Command, container_record
from offsite.agent.environments.builder import EnvironmentBuilder
from offsite.agent.environments.cache import cache_folder
from offsite.shared import files, host, paths, processes
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt
from offsite.shared.records.work_folder import copy_top
from offsite.shared.tools import Reply, run_tool

from .engines import ENGINES, Engine, Launch, Mount, choose_engine

MARKER = "OFFSITE_CONTAINER"
FROM_THE_HOST = re.compile(r"(?i)(https?|no|all)_proxy|TERM|TZ|PIP_(EXTRA_)?INDEX_URL")
# The shell stays as process 1, to reap orphans and so that the command's signals have their usual effect.
# It outlasts a scheduler's SIGTERM, or the container would end while the command is saving.
START = """rm -f "$0"
trap : TERM
{exports}
cd {cwd} || exit 125
{command}
exit $?
"""

_shells: Dict[str, Optional[int]] = {}


class Container:
    def __init__(self, builder: EnvironmentBuilder) -> None:
        context, spec = builder.order.context, builder.spec
        self._shop = builder
        self.engine = choose_engine(builder)
        # The job's variables are not for the tool: its HOME or PATH would mislead it.
        self._host_env = {name: value for name, value in builder.env.items() if name not in builder.order.variables}
        self._host_env.update(
            {name: value for name, value in builder.order.inherited.items() if name not in self._host_env}
        )
        self._host_env.update(self.engine.tool_variables(builder))
        self.image, identity = self.engine.obtain_image(builder)
        builder.inputs = [os.uname().machine, identity]
        builder.facts.update(image=self.image, tool=self.engine.name)
        self._label = label_of(context.attempt) if context else "offsite-" + files.unique_word()
        self._folder = (
            container_record(context.attempt)[: -len(".json")] if context else builder.order.temporary + "/start"
        )
        self._home = paths.container_home(spec["scratch"], spec["project"])
        self._mounts = self._find_mounts()
        if context and builder.order.may_build:
            files.replace_json(
                container_record(context.attempt), {"engine": self.engine.name, "tool": self.engine.tool}
            )

    def variables(self) -> Dict[str, str]:
        """What is added to the image's own."""
        builder, user = self._shop, host.user_name(os.getuid())
        kept = {name: value for name, value in builder.env.items() if FROM_THE_HOST.fullmatch(name)}
        given = {name: value for name, value in builder.order.variables.items() if name != "CUDA_VISIBLE_DEVICES"}
        # The image has no account for the user, and libraries then look at these.
        return {
            "HOME": self._home,
            "USER": user,
            "LOGNAME": user,
            **kept,
            **given,
            **self.engine.gpu_variables(builder),
        }

    def _find_mounts(self) -> List[Mount]:
        spec, context = self._shop.spec, self._shop.order.context
        own = [cache_folder(spec["scratch"]), self._home, self._folder]
        for folder in own:
            files.make_private_folder(folder)
        writable = [*own, *([copy_top(spec), spec["output"]] if context else [self._shop.order.temporary])]
        writable += [spec["work"]] if spec["in_place"] else []
        writable += (spec.get("data") or {}).values() if context else []  # read-only files, but for LMDB's lock
        mounts = [Mount(path, path, "") for path in sorted(set(writable)) if os.path.exists(path)]
        for text in self._shop.keys["mounts"]:
            source, _, rest = text.partition(":")
            target, _, options = ("", "", rest) if rest in ("ro", "rw") else rest.partition(":")
            source = paths.expand(source) if source.startswith(("~", "$")) else os.path.join(spec["work"], source)
            source = os.path.normpath(source)
            if os.path.exists(source):
                target = os.path.normpath(os.path.join(spec["work"], target or source))
                mounts = [mount for mount in mounts if mount.target != target] + [Mount(source, target, options)]
            elif context:  # Docker would make it, as root
                raise OffsiteError(
                    f"There is no {source} to mount.",
                    "mounts: " + text,
                    "Make it, or correct `mounts`.",
                    "no_mount",
                )
        for mount in mounts:
            if ":" in mount.source or ("," in mount.source and self.engine.splits_on_commas):
                fact = f"{self.engine.name} cannot mount {mount.source}."
                raise OffsiteError(fact, "the path holds a colon or a comma", "Choose another folder.", "no_mount")
        return sorted(mounts, key=lambda mount: mount.target)

    def _script(self, words: Sequence[str], env: Dict[str, str], cwd: str) -> str:
        # What the tool sets for itself is put back as the job has it outside.
        own, outside = self.engine.own_variables(), self._shop.order.inherited
        env = dict({name: outside[name] for name in own if name in outside}, **env)
        names = [name for name in env if re.fullmatch(r"[A-Za-z_]\w*", name) and name != "HOSTNAME"]
        lines = ["unset " + " ".join(own)] if own else []
        exports = "\n".join(lines + [f"export {name}={quote(env[name])}" for name in names])
        command = " ".join(map(quote, words))
        if list(words[:2]) == ["bash", "-c"]:
            command = '"$(command -v bash || echo sh)"' + command[len("bash") :]
        path = os.path.join(self._folder, files.unique_word() + ".sh")
        files.make_private_folder(self._folder)
        files.write_new(path, os.fsencode(START.format(exports=exports, cwd=quote(cwd), command=command)), sync=False)
        return path

    def _run(self, name: str, script: str, terminal: bool) -> Command:
        launch = Launch(self.image, name, self._label, self._mounts, ["/bin/sh", script], terminal)
        return Command(self.engine.run_words(self._shop, launch), self._host_env)

    def step_command(self, words: Sequence[str], env: Dict[str, str], cwd: str) -> Command:
        return self._run(self._label + "-" + files.unique_word()[:6], self._script(words, env, cwd), False)

    def job_command(self, words: Sequence[str], env: Dict[str, str], cwd: str, terminal: bool) -> Command:
        env = {name: value for name, value in env.items() if name != "CUDA_VISIBLE_DEVICES"}
        env.update(self.engine.gpu_variables(self._shop))
        if self._shop.order.may_build:
            return self._run(self._label, self._script(words, dict(env, **{MARKER: self._label}), cwd), terminal)
        script = self._script(words, env, cwd)
        joining = self.engine.join_words(self._label, ["/bin/sh", script], terminal)
        if joining:
            return Command(joining, self._host_env)
        return self._run(self._label + "-" + files.unique_word()[:6], script, terminal)

    def start_failure(self, reply: Reply) -> OffsiteError:
        hint = "Check `container_args` and `mounts`. The image needs /bin/sh and env."
        if re.search(r"(?i)device driver|CDI|nvidia", reply.stderr):
            hint = "The host needs the NVIDIA Container Toolkit, and for Podman its CDI file. --gpus 0 runs without."
        fact = f"{self.engine.name} could not start {self.image}."
        return OffsiteError(fact, reply.stderr, hint, "container_failed")


def label_of(attempt: Attempt) -> str:
    return "offsite-{}-{}-{}".format(attempt.spec["id"], attempt.number, re.sub(r"[^\w.-]", "", host.hostname()))


def _recorded_engine(attempt: Attempt) -> Optional[Engine]:
    record = files.read_cache(container_record(attempt))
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
            with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
                inner += re.findall(r"(?m)^NSpid:\s+\d+\s.*?(\d+)$", status.read().decode("ascii", "replace"))
        except ProcessLookupError:
            continue
    script = "kill -{} {}".format(int(number), " ".join(inner))
    words = engine.join_words(label_of(attempt), ["/bin/sh", "-c", script], False) if engine and inner else None
    if words:
        run_tool(words, 30)


def clean_up(attempt: Attempt) -> None:
    engine = _recorded_engine(attempt)
    failure = engine.remove_containers(label_of(attempt)) if engine else None
    files.remove_tree(container_record(attempt)[: -len(".json")])
    if failure:
        attempt.note(f"The container {label_of(attempt)} may be left on {host.hostname()}: {failure}")
    else:
        files.remove(container_record(attempt))
