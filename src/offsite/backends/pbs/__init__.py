"""PBS Pro, OpenPBS and Torque. Some sites put Torque's commands in front of Slurm, so this builds on Slurm's."""

from offsite.backends.slurm import SLURM, SlurmTarget


class PbsTarget(SlurmTarget, kw_only=True):
    pbs_form: str | None = None


PBS = SLURM._replace(
    kind="pbs",
    target=PbsTarget,
    directive="#PBS",
    descriptions={
        **SLURM.descriptions,
        "pbs_form": "`pro`, `torque`, or `slurm` for Torque's commands in front of Slurm. Default: detected.",
    },
)
