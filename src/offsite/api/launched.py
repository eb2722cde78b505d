"""What can be done alike with a run and with a sweep."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from offsite.config.units import parse_size
from offsite.operations.launching.launch import Launch, LaunchOptions
from offsite.operations.runs import control
from offsite.operations.runs.find import LocatedRun
from offsite.shared.errors import UsageError
from offsite.shared.records.labels import Change
from offsite.shared.tree.receiver import require_all

from .arguments import Named, Place, Word, flags_of, texts_of, words_of
from .session import Collector, Notices, client, reread_config, start, turn_to_launch, warn, warn_of
from .waiting import Tracked, take


class Launched(Named):
    @classmethod
    def _from_launch(cls, launch: Launch) -> Self:
        raise NotImplementedError

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def _members(self) -> Sequence[Tracked]:
        raise NotImplementedError

    def _current(self) -> list[LocatedRun]:
        """Asks the hosts, inside a task, and brings `_members` up to date."""
        raise NotImplementedError

    def stop(self) -> Self:
        """Ends it, and returns once it is gone."""
        with Notices() as notices, client.task("stop"):
            runs = self._current()
            for each in self._members:
                each._is_own = False
            take(self._members, control.stop(runs, notices))
        return self

    def resume(self, *arguments: Word, sync: bool = False, queue: bool = True, **keys: Any) -> Self:
        """Starts the next attempt, with more arguments and any keys changed. Returns once it has started or is queued.

        `sync` sends today's code. Of a sweep, only the trials that did not succeed run again.
        """
        from offsite.operations.launching.resume import plan_resume, resume_notices

        flags, words, reporter = flags_of(keys), words_of(arguments), Collector()
        with turn_to_launch(self.name.partition("/")[0]):
            reread_config(runs := self._current())
            launch = plan_resume(runs, flags, words, sync, LaunchOptions(queue=queue), reporter)
            warn(*resume_notices(launch, runs))  # before anything is queued
            start(launch, reporter)
        self._adopt(launch)
        warn_of(launch)
        return self

    def rerun(self, *arguments: Word, fresh: bool = False, queue: bool = True, **keys: Any) -> Self:
        """Repeats it from the start with its own code, options and inputs, and returns the new one, called `name`."""
        from offsite.operations.launching.rerun import plan_rerun

        flags, words, reporter = flags_of(keys), words_of(arguments), Collector()
        with turn_to_launch(flags.get("name")):
            reread_config(runs := self._current())
            launch = plan_rerun(
                runs, runs[0].name != self.name, flags, words, LaunchOptions(fresh, queue=queue), reporter
            )
            start(launch, reporter)
        warn_of(launch)
        return self._from_launch(launch)

    def remove(self, *, force: bool = False) -> None:
        """Deletes it from its host, with any results that were not pulled. `force` stops it first if it is live."""
        from offsite.operations.runs.dependants import refuse_if_needed

        with Notices() as notices, client.task("stop"):
            runs = self._current()
            refuse_if_needed(runs, force)
            (control.remove_by_force if force else control.remove)(runs, notices)

    def tag(self, *tags: str, remove: bool = False) -> Self:
        """Adds tags, or takes them off. `offsite.runs(tag=...)` finds runs by them."""
        given = texts_of(tags, "tag")
        return self._label({"remove": given} if remove else {"add": given})

    def note(self, text: str) -> Self:
        """Replaces its note. Empty text removes it."""
        return self._label({"note": texts_of([text], "note")[0] or None})

    def _label(self, change: Change) -> Self:
        from offsite.operations.runs.labels import change_labels

        with Notices() as notices, client.task("transfer"):
            change_labels(self._current(), change, notices)
        return self

    def _adopt(self, launch: Launch) -> Self:
        take(self._members, launch.runs)
        started = {run.status["id"] for run in launch.runs}
        for each in self._members:
            each._is_own = each._is_own or each._run.status["id"] in started
        return self

    def _pull(self, to: Place | None, latest: str | None, code: bool, bwlimit: str | None) -> Path:
        from offsite.operations.results.pull import Pull

        folder, limit = Path(to).expanduser() if to else None, parse_size(bwlimit) if bwlimit else None
        if code and (latest or not folder):
            raise UsageError("`code` needs `to`, and does not go with `latest`.", code="bad_argument")
        lock = client.lock("folder", os.path.realpath(folder) if folder else self.name.partition("/")[0])
        with Notices() as notices, lock, client.task("transfer"):
            runs = self._current()
            if code and folder:
                from offsite.operations.history.restore_code import restore_code

                restored = restore_code(runs, folder, notices, limit, dry_run=False)
                require_all(restored.problems, "the code")
                return restored.folder
            is_sweep = runs[0].name != self.name
            if folder and is_sweep and len(runs) == 1:  # a sweep's layout does not depend on its size
                folder /= runs[0].name.partition("/")[2]
            pulls = Pull(notices, folder, latest, limit).runs(runs)
        failures = {
            f"{run.name}/{path}" if is_sweep else path: why
            for run, pulled in zip(runs, pulls, strict=True)
            for path, why in pulled.failures(is_live=not run.status["ended"]).items()
        }
        require_all(failures, "the results")
        return pulls[0].folder.parent if is_sweep else pulls[0].path or pulls[0].folder


Subjects = Launched | Place | Iterable["Subjects"]


def each_of(subjects: Iterable[Subjects]) -> Iterator[Launched | str]:
    """Runs, sweeps and names, which may come in lists."""
    for each in subjects:
        if isinstance(each, Launched):
            yield each
        elif isinstance(each, str | os.PathLike):
            yield os.fspath(each)
        elif isinstance(each, Iterable):
            yield from each_of(each)
        else:
            raise UsageError(f"{repr(each)[:80]} is not a run, a sweep or a name.", code="bad_argument")
