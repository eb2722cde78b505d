import json

import pytest

from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.config.sweeps.trials import parse_grid
from offsite.operations.planning.trials import trials_for
from offsite.shared.errors import UsageError

FILES = {
    "s.json": """{"description": "two", "base": {"lr": 1e-4, "python": 3.10, "norm": "no", "amp": true},
                 "configs": [{"_name": "a"}, {"_name": "b", "lr": 0.50, "amp": false}]}""",
    "s.yaml": "- &a {_name: a, lr: 1e-4, python: 3.10, norm: no, amp: true}\n- {<<: *a,_name: b, lr: 0.50, amp: false}",
    "s.toml": """base = { lr = 1e-4, python = 3.10, norm = "no", amp = true }
                 configs = [{ _name = "a" }, { _name = "b", lr = 0.50, amp = false }]""",
    "s.csv": "_name,lr,python,norm,amp\na,1e-4,3.10,no,true\nb,0.50,3.10,no,false\n",
    "excel.CSV": 'sep=;\n;;;;;\n_name; lr ;python;norm;amp;\n\n"a";1e-4;3.10;no;true;\n;;;;;\nb;"0.50";3.10;no;false;',
}
LAUGHS = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


def trials(folder, name=None, text="", grid=(), encoding="utf-8", **keys):
    if name:
        (folder / name).write_text(text, encoding=encoding, newline="\r\n")
    return trials_for(Job(sweep=name, grid=parse_grid(grid), **keys), Project("p", folder, ""))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_every_format_keeps_spelling_and_types(tmp_path, name, encoding):
    first, second = trials(tmp_path, name, FILES[name], encoding=encoding)
    assert (first.suffix, first.label, second.suffix, second.label) == ("00", "a", "01", "b")
    assert first.words["flags"] == ["--lr=1e-4", "--python=3.10", "--norm=no", "--amp=true"]
    assert second.vars == {"lr": "0.50", "python": "3.10", "norm": "no", "amp": "false"}
    assert first.config_text == '{"lr":1e-4,"python":3.10,"norm":"no","amp":true}\n'


def test_a_grid_multiplies_the_file_and_reaches_into_its_tables(tmp_path):
    text = "base: {optim: {lr: 1, wd: .5}, at: 12:00:00, id: '7', ckpt: e=3 it's.pt, x: }\ngrid: {seed: [1, 007]}"
    found = trials(tmp_path, "s.yml", text, ["optim.lr=1e-4,3e-4", "sizes=[1,2]"])
    assert [(each.vars["seed"], each.vars["optim.lr"]) for each in found] == [
        (seed, lr) for seed in ("1", "007") for lr in ("1e-4", "3e-4")
    ]
    shared = {"at": "12:00:00", "id": "7", "ckpt": "e=3 it's.pt", "x": None, "sizes": [1, 2]}
    assert json.loads(found[3].config_text) == {"optim": {"lr": 3e-4, "wd": 0.5}, "seed": "007", **shared}
    assert {"optim.wd=.5", "ckpt='e=3 it\\'s.pt'", "sizes=[1,2]", "x=null"} < set(found[3].words["overrides"])
    assert len(trials(tmp_path, "bare.yaml", "lr: [1, 2]\nseed: [1, 2, 3]\nepochs: 5")) == 6
    assert trials(tmp_path) == []


def test_the_limit_on_trials(tmp_path):
    digits = [f"{key}=0,1,2,3,4,5,6,7,8,9" for key in "abcdefghijkl"]
    assert trials(tmp_path, grid=digits[:4])[-1].suffix == "9999"
    with pytest.raises(UsageError, match="1,000,000,000,000 trials, over the limit of 10,000"):
        trials(tmp_path, grid=digits)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("s.json", '{"base": {}, "config": [{}]}', "unknown key `config`.\nDid you mean `configs`"),
        ("s.json", '{"configs": [{"lr": 1}, 5]}', "entry 2 must be a table"),
        ("s.json", '[{"lr": 1}, {"_name": "b", "lrr": 2}]', r"entry 2 \(b\) has no `lr`"),
        ("s.json", '[{"lr": 1, "lr": 2}]', "`lr` is given twice"),
        ("s.json", '[{"lr": 1},]', "not valid JSON.\n.*line 1"),
        ("s.json", '[{"lr": "\\u0000"}]', "entry 1, `lr`"),
        ("s.json", '{"configs": []}', "no trials"),
        ("s.yaml", "grid: {lr: []}", "`lr` has no values"),
        ("s.yaml", "gpus: [1, 2]", "fills {{gpus}} itself"),
        ("s.yaml", "a: &a [*a]", "32 levels"),
        ("s.yaml", "a: [", "not valid YAML"),
        ("s.csv", "lr\n1\n2,3", "line 3: '3' is in a column with no name"),
        ("s.csv", "lr;b\n0,5;1", "line 2, `lr`: 0,5 could be a decimal or a list"),
        ("s.csv", "0.1,5\n0.2,6", "cannot be the name of a setting"),
        ("s.xlsx", "", "format .* is not known"),
        pytest.param("s.json", "[" * 100_000, "32 levels", id="deep json"),
        pytest.param("s.yaml", "- " * 100_000, "32 levels", id="deep yaml"),
        pytest.param("s.yaml", LAUGHS, "more than 1,000,000 values", id="aliases"),
    ],
)
def test_a_malformed_sweep_names_the_entry_and_the_key(tmp_path, name, text, message):
    with pytest.raises(UsageError, match=message):
        trials(tmp_path, name, text, command="train {{lr}} {{gpus}}")
