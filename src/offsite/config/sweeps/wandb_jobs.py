"""The job that a W&B sweep file describes, and a trial's values in the forms in which `wandb agent` gives them."""

import json
import re
import shlex
from collections.abc import Callable, Container, Iterator

import msgspec

from offsite.config.documents import Table, spelling
from offsite.config.keys import Count, Job
from offsite.config.text import suggestion
from offsite.config.values import as_table, read_key
from offsite.shared.commands.placeholders import PLACEHOLDER
from offsite.shared.errors import UsageError

from .distributions import read_number
from .value_text import as_json, as_text
from .wandb_files import WandbFile

CONFIG_VARIABLE = "WANDB_SWEEP_PARAM_PATH"  # wandb.init lays this file's values over the program's own config
_USUAL_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
_VARIABLE = re.compile(r"\$\{envvar:([A-Za-z_][A-Za-z0-9_]*)\}")
# Each setting's words, from its name and its value.
_FORMS: dict[str, Callable[[str, object], list[str]]] = {
    "args": lambda key, value: [f"--{key}={value}"],
    "args_no_hyphens": lambda key, value: [f"{key}={value}"],
    "args_no_equals": lambda key, value: [f"--{key}", str(value)],
    "args_no_boolean_flags": lambda key, value: [f"--{key}"] * value if type(value) is bool else [f"--{key}={value}"],
    "args_append_hydra": lambda key, value: [f"+{key}={value}"],
    "args_override_hydra": lambda key, value: [f"++{key}={value}"],
}
MACROS = tuple(f"wandb.{name}" for name in (*_FORMS, "args_json"))  # as placeholders


def job_keys(file: WandbFile, given: Table, uses_config: bool) -> Table:
    """`given` are the keys that outrank them. A trial has one file of values, which `uses_config` may have taken."""
    table, where = file.table, file.source
    keys: Table = {}
    if not given.get("command") and (table.get("command") or "program" in table):
        keys["command"] = _command(file)
    if "metric" in table:
        keys["metric"] = _metric(table["metric"], f"{where}, `metric`")
    if "early_terminate" in table:
        keys |= _early_stop(table["early_terminate"], f"{where}, `early_terminate`")
    env = {
        f"WANDB_{key.upper()}": read_key(table[key], str, key, where) for key in ("project", "entity") if key in table
    }
    if "{{config}}" in str(keys.get("command")):
        if given.get("config"):
            raise UsageError(f"{where}: ${{args_json_file}} does not go with --config.", hint="Leave out --config.")
    elif not uses_config:
        env[CONFIG_VARIABLE] = "{{config}}"
    return {**keys, "env": env}


def wandb_notices(job: Job, file: WandbFile) -> Iterator[str]:
    if not fills_wandb_config(job):
        yield "wandb.config does not get the trials' values, because {{config}} or ${args_json_file} is in use."
    if job.metric and not job.metrics_file:
        yield f"offsite reads the metric {job.metric} from what the program prints, and does not see wandb.log."
    for name in dict.fromkeys(_VARIABLE.findall(str(file.table.get("command")))):
        if f"${{{name}?}}" in str(job.command) and name not in job.env and name not in job.secrets:
            yield f"${{envvar:{name}}} is read where the trials run. To set it, pass --env {name}=VALUE."


def fills_wandb_config(job: Job) -> bool:
    return job.env.get(CONFIG_VARIABLE) == "{{config}}" and not job.config


def macro_words(values: Table, used: Container[str]) -> dict[str, list[str]]:
    """Values are written as Python prints them, and a group of nested parameters is one value."""
    if not any(name in used for name in MACROS):
        return {}
    typed = _typed(values)
    shown = {key: as_text(values[key]) if type(value) in (int, float) else value for key, value in typed.items()}
    words = {name: [word for pair in shown.items() for word in form(*pair)] for name, form in _FORMS.items()}
    words["args_json"] = [json.dumps(typed)]
    return {f"wandb.{name}": each for name, each in words.items() if f"wandb.{name}" in used}


def wandb_config(values: Table) -> str:
    """JSON that means the same to wandb's YAML parser, for which 1e-05 is text and 1.0e-05 is a number."""

    def pointed(value: object) -> object:
        if isinstance(value, dict):
            return {key: pointed(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(pointed, value))
        return msgspec.Raw(re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))) if isinstance(value, float) else value

    return msgspec.json.encode({key: {"value": pointed(value)} for key, value in _typed(values).items()}).decode()


def _typed(values: Table) -> Table:
    try:
        return dict(sorted(json.loads(as_json(values)).items()))
    except ValueError as error:  # an integer of thousands of digits
        raise UsageError("A value of the sweep cannot be read.", str(error)[:200], "Put it in quotes.") from None


def _command(file: WandbFile) -> str | list[str]:
    written, where = file.table.get("command") or list(_USUAL_COMMAND), f"{file.source}, `command`"
    if not isinstance(written, list) or any(isinstance(word, dict | list) for word in written):
        raise UsageError(f"{where} is not a list of words.", hint="Give each word a line that begins with `- `.")
    macros = {"env": "env", "interpreter": "python3", "args_json_file": "{{config}}"}
    macros |= {name.removeprefix("wandb."): "{{" + name + "}}" for name in MACROS}
    if "program" in file.table:
        macros["program"] = read_key(file.table["program"], str, "program", file.source)
    words = []
    for word in map(spelling, written):
        if (macro := re.fullmatch(r"\$\{([^{}]*)\}", word)) and not _VARIABLE.fullmatch(word):
            if macro[1] not in macros:
                hint = "Add `program` to the file." if macro[1] == "program" else suggestion(macro[1], macros)
                raise UsageError(f"{where}: {word[:80]} has no value.", hint=hint)
            word = macros[macro[1]]
        words.append(word)
    if words[0] == "env" and words[1:] and not re.match(r"-|\w+=", words[1]):
        del words[0]  # it would only find the program
    return " ".join(map(_in_shell, words)) if any(map(_VARIABLE.search, words)) else words


def _in_shell(word: str) -> str:
    """The shell on the target fills in variables, so that no secret is stored. It fails if one is not set."""
    if PLACEHOLDER.fullmatch(word):
        return word
    parts = enumerate(_VARIABLE.split(word))
    return "".join(f'"${{{part}?}}"' if index % 2 else shlex.quote(part) for index, part in parts if part) or "''"


def _metric(written: object, where: str) -> str:
    table = as_table(written, where)
    goal = str(table.get("goal", "minimize")).lower().replace("ise", "ize")
    name = table.get("name")
    if not isinstance(name, str) or name.strip() in ("", "null") or goal not in ("minimize", "maximize"):
        raise UsageError(f"{where} cannot be read.", hint="Give its `name`, and a `goal` of minimize or maximize.")
    return "max:" * (goal == "maximize") + str(name)


def _early_stop(written: object, where: str) -> Table:
    table = as_table(written, where)
    if table.get("type") != "hyperband":
        raise UsageError(f"{where}: its `type` is not hyperband.", hint="offsite has no other.")
    factor = read_number(table.get("eta", 3), f"{where}, `eta`")
    counts = {key: read_key(table[key], Count, key, where) for key in ("min_iter", "max_iter", "s") if key in table}
    after = counts.get("min_iter", 0)
    if "max_iter" in counts and "s" in counts and factor > 1:  # the first of W&B's `s` brackets below max_iter
        bracket = counts["max_iter"]
        for _ in range(min(counts["s"], 1000)):
            bracket /= factor
            after = int(bracket) or after
    if not after or factor <= 1:
        hint = "Give `min_iter`, or `s` and a `max_iter` of at least `eta`. `eta` must be above 1."
        raise UsageError(f"{where} does not say when to stop a trial.", hint=hint)
    return {"early_stop": True, "early_stop_after": after, "early_stop_factor": factor}
