"""What every provider answers: which hosts there are, and how they go away."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from offsite.channel.endpoint import Endpoint
from offsite.config.keys import Job, Target
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.wire import Json

if TYPE_CHECKING:
    from offsite.channel.reporter import Reporter
    from offsite.operations.runs.find import LocatedRun


class Provider:
    """This class serves hosts that are simply there. A provider that makes machines overrides the rest."""

    # Whether each launch gets machines of its own. Its places are then not remembered, but asked for each time, a
    # launch does not probe them, and a resumed run is moved to what `acquire` returns.
    makes_machines = False
    trouble: OffsiteError | None = None  # why `places` could give only what was last known

    def __init__(self, target: Target, project: str) -> None:
        self.target = target
        self.project = project

    def endpoints(self) -> list[Endpoint]:
        """Where the project's runs may be, in order of preference. Must start nothing."""
        target = self.target
        common = {"root": target.root, "scratch": target.scratch, "timeout": target.timeout}
        if not target.hosts:
            return [Endpoint(target.name, target.kind, target.name, ssh=(), **common)]  # type: ignore[arg-type]
        return [Endpoint(target.name, target.kind, host, ssh=("--", host), **common) for host in target.hosts]  # type: ignore[arg-type]

    def adapt(self, job: Job) -> Job:
        """Refuses bad usage and fills in what the machines imply, such as `nodes`. Needs no login or network."""
        for key in ("vm", "tpu"):
            if getattr(job, key):
                fact = f"--{key} is for cloud machines, and {self.target.name} makes none."
                raise UsageError(fact, "", "Name a cloud target with --on. `offsite vm list` shows kept machines.")
        if "://" in (self.target.archive or ""):
            fact = f"`archive` on {self.target.name} must be a folder. Only cloud targets archive to a bucket."
            hint = "Name a folder on the target, or turn it off with -o archive="
            raise UsageError(fact, str(self.target.archive), hint, "unsupported")
        return job

    def has_machine(self, name: str) -> bool:
        """Whether it keeps a machine of that name. From local files only."""
        return False

    def describe(self, job: Job, runs: int) -> list[str]:
        """Lines for the plan and the summary, such as the price. Needs no login or network."""
        return []

    def acquire(self, job: Job, launch: str, names: Sequence[str], reporter: "Reporter") -> list[Endpoint]:
        """The hosts for a launch of the named runs: candidates, or for machines one for each node, in rank order."""
        return self.endpoints()

    def launched(self, launch: str, runs: Sequence["LocatedRun"], reporter: "Reporter") -> None:
        """The launch has been accepted."""

    def abandon(self, launch: str, reporter: "Reporter") -> None:
        """The launch failed or was interrupted, at any point after `acquire` began."""

    def add_cloud_status(self, endpoint: Endpoint, status: Json) -> Json:
        """Adds what only the provider knows to a run's view, such as a preemption or the cost so far."""
        return status

    def make_readable(self, found: "LocatedRun", reporter: "Reporter") -> "LocatedRun":
        """Makes a run's files readable, for `pull`, `resume` and `rm`. May start a stopped machine."""
        return found

    def release_machines(self, runs: Sequence["LocatedRun"], results_home: bool, reporter: "Reporter") -> None:
        """These runs have ended, and were followed, pulled, stopped or moved away. Their machines may now go."""

    def forget(self, runs: Sequence["LocatedRun"], reporter: "Reporter") -> None:
        """The user has removed these runs."""

    def carries_on(self, found: "LocatedRun") -> bool:
        """Whether a following client should resume this ended run on a new machine."""
        return False

    def clean(self, dry_run: bool, reporter: "Reporter") -> list[str]:
        """Collects leftovers, and returns a line for each."""
        return []

    def check(self) -> list[str]:
        """For `doctor`, where there is no host to ask: what is in order. Raises what is not. Creates nothing."""
        return []

    def warnings(self) -> list[OffsiteError]:
        """For `doctor`, after `check`: what works, but may cost more than the user expects."""
        return []

    def reminders(self) -> list[str]:
        """What costs money unattended, for every command to mention. From local files only."""
        return []
