"""What is on the host already: modules, a conda environment, a venv, an interpreter and the site's own lines.

One shell takes these steps, and the variables that it ends with become the job's.
"""

import os
import re
from shlex import quote
from typing import List, NamedTuple, Optional, Tuple, Type

from offsite.shared import nvidia, paths
from offsite.shared.errors import OffsiteError
from offsite.shared.tools import find_tool
from offsite.shared.tree.entries import hash_inputs

from .base import USES_CONDA, USES_MODULES
from .builder import EnvironmentBuilder, Unavailable, write_wrapper
from .cache import BuildRecord

CONDA_HOMES = [
    *("~/" + name for name in ("miniforge3", "mambaforge", "miniconda3", "anaconda3", "miniconda", "anaconda")),
    *("/opt/" + name for name in ("conda", "miniforge3", "miniconda3", "anaconda3")),
    "/usr/local/anaconda3",
]

# Debian's /etc/profile starts PATH afresh.
LOG_IN = """
offsite_path=$PATH
{
    . /etc/profile
    for offsite_file in ~/.bash_profile ~/.bash_login ~/.profile; do
        [ -r "$offsite_file" ] && { . "$offsite_file"; break; }
    done
} >/dev/null 2>&1
offsite_lost=$(echo "$offsite_path" | tr : '\\n' | grep -vxF "$(echo "$PATH" | tr : '\\n')" | tr '\\n' :)
PATH=$offsite_lost$PATH
"""
FIND_MODULES = """
for offsite_file in "$MODULESHOME/init/bash" /usr/share/lmod/lmod/init/bash /usr/share/[Mm]odules/init/bash; do
    command -v module >/dev/null || { [ -r "$offsite_file" ] && . "$offsite_file"; }
done
command -v module >/dev/null
"""
LEAVE_OTHERS = """
for offsite_old in "$VIRTUAL_ENV" "$CONDA_PREFIX"; do
    [ -n "$offsite_old" ] && PATH=$(echo "$PATH" | tr : '\\n' | grep -vxF "$offsite_old/bin" | paste -sd: -)
    [ -x "$offsite_old/bin/conda" ] && export CONDA_EXE="$offsite_old/bin/conda"
done
unset VIRTUAL_ENV PYTHONHOME CONDA_PREFIX CONDA_PREFIX_1 CONDA_PREFIX_2 CONDA_DEFAULT_ENV CONDA_SHLVL
"""
# With `set -a` the functions reach a command that is a shell string.
FIND_CONDA = """
offsite_conda=
for offsite_tool in "$CONDA_EXE" conda HOMES "$MAMBA_EXE" micromamba ~/.local/bin/micromamba ~/bin/micromamba; do
    case $offsite_tool in *mamba) offsite_hook="shell hook -s bash" ;; *) offsite_hook="shell.bash hook" ;; esac
    command -v "$offsite_tool" >/dev/null || continue
    offsite_hook=$(CONDA_AUTO_ACTIVATE_BASE=false "$offsite_tool" $offsite_hook) || continue
    set -a
    eval "$offsite_hook"
    case $offsite_tool in *mamba) eval "conda() { ${offsite_tool##*/} \\"\\$@\\"; }" ;; esac
    set +a
    offsite_conda=$offsite_tool
    break
done
[ -n "$offsite_conda" ]
""".replace("HOMES", " ".join(home + "/bin/conda" for home in CONDA_HOMES))
# What `conda activate` does, for when the folder is known and there may be no conda.
ENTER_PREFIX = """
[ -d {0}/conda-meta ] && export CONDA_PREFIX={0} CONDA_DEFAULT_ENV={0} CONDA_SHLVL=1 PATH={0}/bin:"$PATH" &&
for offsite_file in {0}/etc/conda/activate.d/*.sh; do [ ! -r "$offsite_file" ] || . "$offsite_file" || :; done
"""
NOT_THE_JOBS = re.compile(r"offsite_.*|_|SHLVL|PWD|OLDPWD|OFFSITE_PROJECT_DIR")


class ShellStep(NamedTuple):
    script: str
    fact: str = ""  # without one, the step cannot fail
    hint: str = ""
    code: str = "activation_failed"
    error: Type[OffsiteError] = OffsiteError


def module_steps(builder: EnvironmentBuilder) -> List[ShellStep]:
    names = list(builder.keys["modules"])
    if builder.keys["modules_file"]:
        names += re.sub("#.*", "", builder.project.text(builder.keys["modules_file"], "`modules_file`")).split()
    logs_in = names or builder.keys["activate"] or re.search(USES_MODULES, _shell_text(builder))
    steps = [ShellStep(LOG_IN)] if logs_in else []
    if names:
        hint = "Unset `modules` for this target, or define `module` in your login profile."
        steps.append(ShellStep(FIND_MODULES, "This host has no `module` command.", hint, "no_modules", Unavailable))
    elif steps:
        steps.append(ShellStep(FIND_MODULES))
    for name in names:
        hint = "`module spider {}` on the host lists what there is.".format(name.partition("/")[0])
        steps.append(ShellStep("module load " + quote(name), f"Module {name} did not load.", hint, "no_module"))
    return steps


def _shell_text(builder: EnvironmentBuilder) -> str:
    command = builder.spec["command"]
    return "\n".join([*builder.keys["activate"], command if isinstance(command, str) else ""])


def _located(builder: EnvironmentBuilder, path: str) -> str:
    """A relative path is looked for in the work folder, then in the home folder."""
    located = builder.locate(path)
    return located if os.path.lexists(located) else paths.expand(path)


def conda_steps(builder: EnvironmentBuilder, name: str) -> List[ShellStep]:
    fact = f"There is no conda environment {name} on this host."
    hint = 'See `conda env list` there, or build one with requirements = "environment.yml".'
    if "/" in name:
        return [ShellStep(ENTER_PREFIX.format(quote(_located(builder, name))), fact, hint, "no_conda_env", Unavailable)]
    # A login profile is where a conda in an unusual place is set up, and the list of environments knows other condas'.
    find = f"{{ {FIND_CONDA}\n}} || {{ {LOG_IN}\n{LEAVE_OTHERS}\n{FIND_CONDA}\n}}"
    listed = "grep -m1 -x {} ~/.conda/environments.txt".format(quote(".*/" + name))
    enter = 'conda activate {} || {{ offsite_prefix=$({}) && conda activate "$offsite_prefix"; }}'
    no_tool = "Give the environment's path as `conda`, or name the module that provides conda in `modules`."
    return [
        ShellStep(find, "This host has no conda, mamba or micromamba.", no_tool, "no_conda", Unavailable),
        ShellStep(enter.format(quote(name), listed), fact, hint, "no_conda_env", Unavailable),
    ]


def own_steps(builder: EnvironmentBuilder) -> List[ShellStep]:
    keys, text = builder.keys, _shell_text(builder)
    steps = [ShellStep(LEAVE_OTHERS)] if keys["conda"] or keys["venv"] or re.search(r"activate\b", text) else []
    if re.search(USES_CONDA, text):
        steps.append(ShellStep(FIND_CONDA))
    for line in keys["activate"]:
        script = 'cd "$OFFSITE_PROJECT_DIR" && eval ' + quote(line)
        steps.append(ShellStep(script, "An `activate` line failed: " + line, "Try it in a login shell on the host."))
    if keys["conda"]:
        steps += conda_steps(builder, keys["conda"])
    if keys["venv"]:
        venv = _located(builder, keys["venv"])
        script = '[ -x {0}/bin/python ] && export VIRTUAL_ENV={0} PATH={0}/bin:"$PATH"'.format(quote(venv))
        hint = "Give its path on the host, or have one built with `requirements`."
        steps.append(ShellStep(script, f"There is no virtual environment at {venv}.", hint, "no_venv", Unavailable))
    if keys["python"]:
        name = re.sub(r"^(?=\d)", "python", keys["python"])
        name = _located(builder, name) if "/" in name else name
        find = "command -v {0} || PATH=$PATH:~/.local/bin uv python find {0}".format(quote(name))
        script = f'offsite_python=$({find}) && [ -x "$offsite_python" ]'
        hint = "Give the path of one on the host as `python`, or load it with `modules`."
        steps.append(ShellStep(script, f"There is no interpreter {name}.", hint, "no_python", Unavailable))
    return steps


def activate(builder: EnvironmentBuilder, steps: List[ShellStep]) -> Tuple[str, str]:
    """Takes the steps, and returns the Python that the shell finds after them, and the one that it found before."""
    find_python = "$(command -v python3 || command -v python)"
    lines = ["exec 3>&1 1>&2", "offsite_python= offsite_first=" + find_python]
    for step in steps:
        on_failure = "exit 1" if step.fact else ":"
        lines += ["printf . >&3", f"eval {quote(step.script)} 3>&- || {on_failure}", "set +eu"]
    lines.append("export offsite_first offsite_python=${offsite_python:-" + find_python + "}")
    lines.append("printf '\\0' >&3; env -0 >&3")
    either_shell = 'command -v bash >/dev/null && exec bash -c "$0"; eval "$0"'
    top = builder.top() if builder.keys["activate"] else "/"
    reply = builder.run(["/bin/sh", "-c", either_shell, "\n".join(lines)], capture=True, OFFSITE_PROJECT_DIR=top)
    taken, finished, listing = reply.stdout.partition("\0")
    if not finished:
        failed = steps[min(len(taken), len(steps)) - 1] if taken and steps else ShellStep("")
        if not failed.fact:
            raise builder.start_failure(reply)
        raise failed.error(failed.fact, reply.stderr, failed.hint, failed.code)
    after = {name: value for name, _, value in (item.partition("=") for item in listing.split("\0")) if name}
    builder.env = {name: value for name, value in after.items() if not NOT_THE_JOBS.fullmatch(name)}
    for name, value in builder.request.variables.items():
        # The job's own variables stand, unless a step has only added folders to one.
        if f":{value}:" not in f":{builder.env.get(name)}:":
            builder.env[name] = value
    # A profile or a module that sets the mask would put the job on GPUs that it was not given.
    given = {} if builder.in_container else {**builder.inherited, **builder.request.variables}
    builder.env.update({name: given[name] for name in (nvidia.MASK, nvidia.ORDER) if name in given})
    return after.get("offsite_python", ""), after.get("offsite_first", "")


def enter_existing(builder: EnvironmentBuilder) -> None:
    keys, packages_before = builder.keys, builder.env.get("PYTHONPATH")
    steps = ([] if builder.in_container else module_steps(builder)) + own_steps(builder)
    found: Optional[Tuple[str, str]] = None

    def first_time(_: str) -> BuildRecord:
        nonlocal found
        found = activate(builder, steps)
        return {}

    if keys["activate"]:
        # Tools such as vsc-venv install at their first call, which runs that start together must not all make.
        entry = builder.entry("activate", keys["activate"], builder.project.mentioned(keys["activate"]))
        if builder.request.may_build:
            builder.obtain(entry, "what `activate` sets up", first_time)
    if not steps and not builder.in_container:  # a shell would have nothing to do
        path = builder.env.get("PATH", os.defpath)
        python = first = find_tool("python3", path) or find_tool("python", path) or ""
    else:
        python, first = found or activate(builder, steps)
    builder.python = python or None
    moved = python != first and not keys["python"]
    given = keys["conda"] or keys["venv"] or keys["image"] or builder.in_container
    builder.layered = bool(given or moved or builder.env.get("PYTHONPATH") != packages_before)
    real = os.path.realpath(python) if python and not builder.in_container else None
    loaded = builder.env.get("LOADEDMODULES") if keys["modules"] or keys["modules_file"] else None
    builder.inputs.append([builder.python, real, builder.layered, loaded])
    if keys["python"] and python:
        _make_default_python(builder, python)


def _make_default_python(builder: EnvironmentBuilder, python: str) -> None:
    """Makes `python` and `python3` mean this interpreter. A link to it would lose its venv."""
    if os.path.dirname(python) not in ("/usr/bin", "/bin"):
        builder.put_first("PATH", os.path.dirname(python))
    folder = builder.kept_folder("python-" + hash_inputs(python))
    for program in (os.path.join(folder, name) for name in ("python", "python3")):
        if not os.access(program, os.X_OK):
            write_wrapper(program, quote(python))
    builder.put_first("PATH", folder)
