"""Makes a conda environment from an environment.yml."""

import os
import re
from typing import List, Optional

from offsite.agent.environments.activation import CONDA_HOMES, LEAVE_OTHERS, ShellStep, activate, conda_steps
from offsite.agent.environments.builder import EnvironmentBuilder, NoIndex, Unavailable, require
from offsite.agent.environments.cache import BuildRecord
from offsite.shared import files
from offsite.shared.dependencies.manifests import folder_of, join
from offsite.shared.dependencies.requirements import split_pip
from offsite.shared.errors import OffsiteError

from . import venvs
from .pip import Pip

NETWORK_FAILURE = r"(?i)resolve host|could(n.t| not) connect|CONNECTION FAILED|timeout was reached|unreachable"


def find_conda(builder: EnvironmentBuilder) -> Optional[str]:
    folders = [os.path.dirname(builder.env[name]) for name in ("MAMBA_EXE", "CONDA_EXE") if builder.env.get(name)]
    folders += [home + "/bin" for home in CONDA_HOMES]
    for name in ("micromamba", "mamba", "conda"):
        if builder.in_container:
            found = builder.run(["sh", "-c", "command -v " + name], capture=True).stdout.strip()
        else:
            found = builder.find(name, *folders) or ""
        if found:
            return found
    return None


def create(builder: EnvironmentBuilder, text: str, prefix: str, what: str) -> None:
    tool = find_conda(builder)
    if not tool:
        hint = "Put micromamba in ~/.local/bin there, name a conda module in `modules`, or use a requirements file."
        raise Unavailable("This host has no conda, mamba or micromamba.", "needed for " + what, hint, "no_conda")
    listing = prefix + ".yml"
    files.write_new(listing, text.encode("utf-8"), sync=False)
    words = [tool, "env", "create", "--prefix", prefix, "--file", listing]
    reply = builder.run(words, CONDA_ALWAYS_YES="true", MAMBA_ALWAYS_YES="true")
    hint = "Correct the package or the channel that the lines above name."
    cut_off = builder.context and re.search(NETWORK_FAILURE, reply.stderr)
    require(reply, f"The conda environment of {what} was not made.", hint, NoIndex if cut_off else OffsiteError)


def enter(builder: EnvironmentBuilder, folder: str) -> None:
    builder.python = activate(builder, [ShellStep(LEAVE_OTHERS), *conda_steps(builder, folder + "/conda")])[0]


class Conda(Pip):
    """The file's pip section is a layer on top, so that own code in it is treated as in a requirements file."""

    chooses_python = True

    def inputs(self) -> List[object]:
        return [split_pip(self.project.text(self.path))[0], *super().inputs()]

    def check(self) -> None:
        """Its Python is not known until it is built."""

    def install(self, folder: str, code: str) -> BuildRecord:
        prefix = os.path.join(folder, "conda")
        text, pip_lines = split_pip(self.project.text(self.path))
        create(self.builder, text, prefix, self.path)
        if venvs.site_packages(prefix):
            venvs.connect(prefix, [])
        if not pip_lines:
            return {"conda": True}
        enter(self.builder, folder)
        self.builder.layered = True
        # As conda does it: the files that the lines include count from there.
        listing = join(code, folder_of(self.path), f"offsite-{files.unique_word()}.txt")
        files.write_new(listing, "\n".join(pip_lines).encode("utf-8"), sync=False)
        self.needs.arguments = ["--requirement", listing]
        try:
            return {**super().install(folder, code), "conda": True}
        finally:
            files.remove(listing)
