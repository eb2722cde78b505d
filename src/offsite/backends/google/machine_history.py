"""When each machine ran, as this laptop has seen it. Unlike the ledger's entry, it outlasts the machine."""

import contextlib
import json
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from offsite.backends.provider import MachineQuote, MachineSpan
from offsite.config.folders import user_folder
from offsite.shared import files
from offsite.shared.schema import Table
from offsite.shared.stores.backups import Manifest

from .compute import catalog
from .compute.machine import HOURS_A_MONTH, Machine, MachineSettings


class Period(Struct):
    start: float
    end: float | None = None
    is_exact: bool = True  # or else `end` is only when the machine was first found off


class History(Struct, kw_only=True):
    name: str
    settings: MachineSettings
    projects: list[str] = []  # that have used it, besides the one that it was made for
    periods: list[Period] = []
    is_queued: bool = False
    gone: float | None = None

    def save(self) -> None:
        with contextlib.suppress(OSError):  # a full disk must not keep a machine from being deleted
            files.make_private_folder(str(_folder()))
            files.replace_bytes(str(_path(self.name, self.settings)), msgspec.json.encode(self))

    def end_period(self, at: float, is_exact: bool) -> None:
        if self.periods and (last := self.periods[-1]).end is None:
            last.end, last.is_exact = max(last.start, min(at, last.start + self.settings.lifetime)), is_exact


def note(machine: Machine, used_by: str | None = None) -> None:
    """Takes in the machine's present state."""
    path, now = _path(machine.name, machine.settings), time.time()
    history = _read(path) or History(name=machine.name, settings=machine.settings)
    before, periods = msgspec.json.encode(history), history.periods
    history.is_queued, history.gone = machine.state == "queued", None
    if used_by and used_by not in history.projects:
        history.projects.append(used_by)
    if not history.is_queued and (not periods or machine.started > periods[-1].start):
        history.end_period(machine.started, is_exact=False)
        periods.append(Period(max(machine.started, (periods[-1].end or 0) if periods else 0)))
    elif machine.billing and periods[-1].end is not None:
        periods.append(Period(now))  # a TPU does not say when it was started
    if not machine.billing:
        history.end_period(machine.stopped or now, is_exact=bool(machine.stopped))
    if msgspec.json.encode(history) != before:
        history.save()


def note_gone(name: str, settings: MachineSettings, is_exact: bool) -> None:
    history = _read(_path(name, settings))
    if history and not history.gone:
        history.is_queued, history.gone = False, time.time()
        history.end_period(history.gone, is_exact)
        history.save()


def quote(settings: MachineSettings, prices: dict[str, float]) -> MachineQuote:
    """A price that was not known when the machine was made may have been added to `prices` since."""
    tpu = catalog.tpu_shape(settings.shape) if settings.shape.partition("-")[0] in catalog.TPUS else None
    key, hourly = tpu.generation if tpu else settings.shape, settings.hourly
    if hourly is None and key in prices:
        hourly = prices[key] * (tpu.chips if tpu else 1)
    return MachineQuote(
        id=settings.id,
        shape=settings.shape,
        gpus=tpu.chips if tpu else settings.gpus,
        seconds=settings.lifetime,
        hourly=None if hourly is None else hourly + settings.disk_monthly / HOURS_A_MONTH,
        price_cure=f'Add prices = {{ "{key}" = DOLLARS_AN_HOUR }} to the target {settings.target}.',
    )


def spans(target: str, project: str, saved: Sequence[Manifest], prices: dict[str, float]) -> Iterator[MachineSpan]:
    """`saved` has the project's runs whose machines are off. They tell of machines that this laptop never saw."""
    runs: dict[str, list[Manifest]] = {}
    for manifest in saved:
        runs.setdefault(manifest["machine"]["id"], []).append(manifest)
    seen = {history.settings.id: history for history in filter(None, map(_read, _folder().glob("*.json")))}
    for history in [*seen.values(), *(_history_of(own) for key, own in runs.items() if key not in seen)]:
        settings, own = history.settings, runs.get(history.settings.id, [])
        # Release 0.1 did not note what a machine was made for.
        if settings.target == target and (own or settings.made_for in ("", project) or project in history.projects):
            yield from _spans_of(history, None if settings.keep else _last_end(own), quote(settings, prices))


def _spans_of(history: History, last_end: float | None, terms: MachineQuote) -> Iterator[MachineSpan]:
    """A machine that nobody keeps ends itself after its last run."""
    now, name = time.time(), history.name
    disk = terms._replace(gpus=0, hourly=history.settings.disk_monthly / HOURS_A_MONTH)
    if history.is_queued:
        yield MachineSpan(name, terms, now, None)
    following = [*(period.start for period in history.periods[1:]), history.gone or now]
    for period, next_start in zip(history.periods, following, strict=False):
        if period.end is None and now < period.start + terms.seconds:
            yield MachineSpan(name, terms, period.start, None)
            continue
        end = period.end or period.start + terms.seconds
        if not period.is_exact and last_end and period.start < last_end < end:
            end = last_end
        yield MachineSpan(name, terms, period.start, end)
        if period.is_exact or history.settings.at_deadline == "stop":
            yield MachineSpan(name, disk, end, max(end, next_start))


def _history_of(runs: Sequence[Manifest]) -> History:
    record = runs[0]["machine"]
    given = (len(started.get("gpu_ids") or []) for run in runs for started in _records(run, "started.json"))
    settings = MachineSettings(
        id=record["id"],
        target=record["target"],
        shape=record["shape"],
        gpus=catalog.vm_shape(None, None, record["shape"]).gpus or max(given, default=0),
        lifetime=record["lifetime"],
        hourly=record["hourly"],
        disk_monthly=record["disk_monthly"],
    )
    end = min(_last_end(runs) or math.inf, record["deadline"], time.time())
    return History(name=record["name"], settings=settings, periods=[Period(record["started"], end)], gone=end)


def _last_end(runs: Sequence[Manifest]) -> float | None:
    if not all(run["ended"] for run in runs):
        return None
    return max((end.get("at") or 0 for run in runs for end in _records(run, "end.json")), default=None)


def _records(run: Manifest, name: str) -> Iterator[Table]:
    with contextlib.suppress(KeyError, ValueError):
        yield json.loads(run["records"][f"attempts/{run['attempt']}/{name}"])


def _folder() -> Path:
    return user_folder("state") / "machine-history"


def _path(name: str, settings: MachineSettings) -> Path:
    return _folder() / f"{name}-{settings.id}.json"


def _read(path: Path) -> History | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=History)
    except (OSError, msgspec.DecodeError):
        return None
