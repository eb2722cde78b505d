"""A sweep file, a grid and a search, multiplied out into the settings of each trial."""

import itertools
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from offsite.config.documents import Table, Unquoted, flatten
from offsite.config.keys import Job
from offsite.config.values import as_table, canonical, split_choices
from offsite.shared.errors import UsageError

from .dialects import refuse_described_values, refuse_other_tools
from .distributions import Choice, Space, parse_distribution
from .files import MAX_SETTINGS_BYTES, MAX_TRIALS, read_sweep_file, too_large
from .value_text import as_text
from .wandb_files import WandbFile, read_wandb

_SECTIONS = ("description", "base", "configs", "grid")
_FORMS, _SETTING_BYTES = 5, 24  # a setting is sent in five forms, with quotes and commas around each
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_REMARK = re.compile(r"_+(note|comment|desc|description|doc|todo|why|reason|remark)s?_*\d*", re.IGNORECASE)

Grid = dict[str, list[object]]


class Settings(NamedTuple):
    where: str  # the file and the entry, for a message
    label: str
    values: Table


class Sweep(NamedTuple):
    base: Table
    entries: list[Settings]
    axes: Grid
    space: Space  # the settings that are sampled
    notices: list[str]
    wandb: WandbFile | None = None
    samples: int = 1
    seed: int = 0
    cap: int | None = None  # on the combinations of `entries` and `axes`
    passed_over: Sequence[str] = ()  # keys that begin with _, and are not plainly remarks

    @property
    def is_bayes(self) -> bool:
        return bool(self.space and self.wandb and self.wandb.method == "bayes")


def parse_grid(options: Iterable[str]) -> dict[str, list[str]]:
    """Each --grid KEY=A,B."""
    grid: dict[str, list[str]] = {}
    for option in options:
        key, equals, choices = (part.strip() for part in option.partition("="))
        if not equals or key in grid:
            fact = f"--grid {key} is given twice." if equals else f"--grid {option[:80]!r} is not KEY=A,B."
            raise UsageError(fact, hint="Give each key once, with all its values: --grid lr=1e-4,3e-4.")
        grid[key] = split_choices(choices)
    return grid


def read_sweep(path: Path | None, job: Job, used: Container[str] = ()) -> Sweep:
    """The job's `grid` and `search` outrank the file's values for the same settings.

    `used` has the placeholders of the job. A key among them is a setting, even if it begins with _.
    """
    annotations = _Annotations(used)
    sweep = _read_file(path, annotations) if path else Sweep({}, [Settings("The grid", "", {})], {}, {}, [])
    grid = _checked_grid({key: list(map(Unquoted, choices)) for key, choices in job.grid.items()}, "The grid")
    search = {key: parse_distribution(key, text) for key, text in _checked(job.search, "The search").items()}
    for key in grid.keys() & search.keys():
        raise UsageError(f"`{key}` is both in the grid and in the search.", hint="Leave it out of one of them.")
    in_file = {*sweep.axes, *(key for entry in sweep.entries for key in flatten(entry.values))} if search else set()
    sweep.notices.extend(
        f"`{key}` is sampled, and its values in {path} are not used." for key in search if key in in_file
    )
    axes = {key: choices for key, choices in sweep.axes.items() if key not in search} | grid
    space = {key: each for key, each in sweep.space.items() if key not in grid} | search
    sweep = sweep._replace(axes=axes, space=space, seed=job.seed or 0, passed_over=list(annotations.passed_over))
    return _with_count(sweep, job)


def _with_count(sweep: Sweep, job: Job) -> Sweep:
    wandb = sweep.wandb
    if not sweep.space:
        refuse_stray_keys(replace(job, trials=None) if wandb else job)
        return sweep._replace(cap=(job.trials or wandb.run_cap) if wandb else None)
    is_grid = not wandb or wandb.method == "grid"
    count = job.trials or (wandb.run_cap if wandb and not is_grid else None)
    if not count:
        fact = "A search needs a number of trials." if is_grid else f"{job.sweep} has no `run_cap`, so it has no end."
        raise UsageError(fact, hint="Say how many trials to run, as in --trials 20. You can raise that later.")
    return sweep._replace(samples=count, cap=wandb.run_cap if wandb and is_grid else None)


def refuse_stray_keys(job: Job) -> None:
    """For a job that samples nothing."""
    if job.trials:
        hint = "Add one, as in --search lr=loguniform:1e-5,1e-2. To repeat a run, use --grid seed=1,2,3."
        raise UsageError("--trials counts the samples of a search, and there is no search.", hint=hint)
    if job.seed is not None:
        hint = "To give your program a seed, put it in the command, or use --grid seed=1,2,3."
        raise UsageError("--seed is the seed of a search, and there is no search.", hint=hint)


def trials_per_sample(sweep: Sweep) -> int:
    """Refuses a sweep that is too large, before any of it is made."""
    combinations = len(sweep.entries)
    for choices in sweep.axes.values():
        combinations = min(combinations * len(choices), 10**18)
    kept = min(combinations, sweep.cap or combinations)
    if (count := kept * sweep.samples) > MAX_TRIALS:
        shown = f"{count:,}" if count < 10**18 else "countless"
        hint = "Give fewer values" + " or fewer --trials" * (sweep.samples > 1) + "."
        raise UsageError(f"The sweep has {shown} trials, over the limit of {MAX_TRIALS:,}.", hint=hint)
    if kept * sweep.samples * len(sweep.space) * _SETTING_BYTES > MAX_SETTINGS_BYTES:
        raise too_large()
    return kept


def combine(sweep: Sweep, samples: Iterable[Table]) -> list[Settings]:
    """Every sample with every entry of the file and every combination of the grids. The last key varies fastest."""

    def combinations(sample: Table) -> Iterator[Settings]:
        for entry in sweep.entries:
            own = _lay_over(_lay_over(sweep.base, entry.values), sample)
            for combination in itertools.product(*sweep.axes.values()):
                yield entry._replace(values=_lay_over(own, dict(zip(sweep.axes, combination, strict=True))))

    trials, size = [], 0
    for sample in samples:
        for trial in itertools.islice(combinations(sample), sweep.cap):
            trials.append(trial)
            size += len(trial.label) + max(_least_size(trial.values), _SETTING_BYTES * len(sweep.axes))
            if size > MAX_SETTINGS_BYTES:
                raise too_large()
    return trials


def _least_size(value: object, key_length: int = 0) -> int:
    """No more than the bytes that a host is sent for it, found without making any of them."""
    if isinstance(value, dict) and value:
        return sum(_least_size(item, key_length + len(key) + 1) for key, item in value.items())
    return (_FORMS - 1) * key_length + _FORMS * _length(value) + _SETTING_BYTES


def _length(value: object) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(len, value)) + _length(list(value.values()))
    return len(value) + sum(map(_length, value)) if isinstance(value, list) else 1


class _Annotations:
    """Takes out keys such as `_note`. Hydra's `_target_` is a setting, and so is fairseq's nested `model._name`."""

    def __init__(self, used: Container[str]) -> None:
        self._used = used
        self.passed_over: dict[str, None] = {}

    def strip(self, table: Table, is_nested: bool = False) -> Table:
        kept = {}
        for key, value in table.items():
            is_remark = key.startswith("_") and _REMARK.fullmatch(key)
            is_private = key.startswith("_") and not key.endswith("_") and not is_nested
            if not (is_remark or is_private) or key in self._used:
                kept[key] = self.strip(value, is_nested=True) if isinstance(value, dict) else value
            elif not is_remark and key != "_name":
                self.passed_over[key[:80]] = None
        return kept


def _read_file(path: Path, annotations: _Annotations) -> Sweep:
    document = read_sweep_file(path)
    if wandb := read_wandb(document, str(path)):
        where = f"{path}, parameters"
        _checked({key: each.values if isinstance(each, Choice) else None for key, each in wandb.space.items()}, where)
        base, axes = _checked(wandb.base, where), _checked_grid(wandb.axes, where)
        return Sweep(base, [Settings(str(path), "", {})], axes, wandb.space, list(wandb.notices), wandb)
    table = {"configs": document} if isinstance(document, list) else as_table(document, str(path))
    if not {"base", "configs", "grid"} & {key.lower() for key in table}:
        refuse_other_tools(table, str(path))
        refuse_described_values(table, str(path))
        if _is_bare_grid(annotations.strip(table)):
            table = {"grid": table}
    sections = canonical({key: value for key, value in table.items() if key[:1] != "_"}, _SECTIONS, str(path))
    base, grid = (annotations.strip(as_table(sections.get(key, {}), f"{path}, {key}")) for key in ("base", "grid"))
    refuse_described_values(grid, f"{path}, grid")
    configs = sections.get("configs", [{}] if grid else [])
    if not isinstance(configs, list) or not configs:
        hint = "Give `configs`, a list of tables, or `grid`, a table of lists."
        raise UsageError(f"{path} has no trials.", hint=hint)
    if len(configs) > MAX_TRIALS:
        raise UsageError(f"{path} has {len(configs):,} trials, over the limit of {MAX_TRIALS:,}.", hint="Split it.")
    entries, size = [], 0
    for number, config in enumerate(configs, 1):
        values = as_table(config, f"{path}, entry {number}")
        label = as_text(values.get("_name", ""))
        where = f"{path}, entry {number}" + (f" ({label[:80]})" if label else "")
        values = annotations.strip(values)
        size += _least_size(values)
        if size > MAX_SETTINGS_BYTES:
            raise too_large()
        entries.append(Settings(where, label, _checked(values, where)))
    return Sweep(_checked(base, f"{path}, base"), entries, _checked_grid(grid, f"{path}, grid"), {}, [])


def _is_bare_grid(table: Table) -> bool:
    lists = [value for value in table.values() if isinstance(value, list)]
    holds_tables = any(isinstance(item, dict) for items in lists for item in items)
    return bool(lists) and not holds_tables and not any(key.lower() in _SECTIONS for key in table)


def _checked(table: Table, where: str) -> Table:
    if _least_size(table) > MAX_SETTINGS_BYTES:  # before its keys are joined with dots, which repeats them
        raise too_large()
    for key in table:
        if not re.fullmatch(r"\+{0,2}[^\W\d][\w./@-]{0,199}", key):
            hint = "Use letters, digits and _ . - /, with a letter first. A CSV file's first row names its columns."
            raise UsageError(f"{where}: {key[:80]!r} cannot be the name of a setting.", hint=hint)
    for key, value in flatten(table).items():
        if not (_is_text(key) and _is_text(value)):
            raise UsageError(f"{where}, `{key[:80]}`: it holds a character that is not text.", hint="Remove it.")
    return table


def _is_text(value: object) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_text, [*value, *value.values()] if isinstance(value, dict) else value))
    return not (isinstance(value, str) and _NOT_TEXT.search(value))


def _checked_grid(grid: Table, where: str) -> Grid:
    axes = flatten(_checked(grid, where))
    for key, choices in axes.items():
        if choices in ([], {}):
            raise UsageError(f"{where}: `{key}` has no values.", hint=f"List them, as in {key}=1,2.")
    return {key: choices if isinstance(choices, list) else [choices] for key, choices in axes.items()}


def _lay_over(base: Table, values: Table) -> Table:
    """Tables merge by key, and `optim.lr` reaches into the table `optim`, where there is one."""
    merged = dict(base)
    copies: dict[int, Table] = {}  # each table is copied once, however many keys reach into it

    def own(table: Table, key: str) -> Table:
        if id(table[key]) not in copies:
            table[key] = dict(table[key])
        return copies.setdefault(id(table[key]), table[key])

    def put(table: Table, key: str, value: object) -> None:
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            inner = own(table, key)
            for each in value.items():
                put(inner, *each)
        else:
            table[key] = value

    for key, value in values.items():
        table = merged
        while "." in key and isinstance(table.get(key.partition(".")[0]), dict):
            head, _, key = key.partition(".")
            table = own(table, head)
        put(table, key, value)
    return merged
