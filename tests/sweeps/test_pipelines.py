import pytest
from lab import BOARD, wait_until

from offsite.config.pipelines import read_pipeline
from offsite.operations.pipelines.steps import Selection
from offsite.shared.errors import UsageError

PREPARE = f"""
    [jobs.collect]
    on = "gpu-1"
    command = '''
        echo {{{{task}}}} >> {BOARD}/collected
        until [ -e {BOARD}/go-{{{{task}}}} ]; do sleep 0.05; done
        echo {{{{task}}}} {{{{limit}}}} > episodes.txt'''

    [pipelines.prepare]
    lists.tasks = [{{ task = "peg", limit = 1e3 }}, {{ task = "door", limit = 5 }}, {{ task = "lid", limit = 7 }}]
    steps = [
        {{ job = "collect", each = "tasks" }},
        {{ name = "process", local = ["sh", "merge.sh", "{{{{collect}}}}"] }},
        {{ name = "upload", push = "all.txt", on = "gpu-1", to = "~/data/all.txt" }},
    ]
"""
EVALUATE = """
    [pipelines.evaluate]
    vars = { epoch = "last" }
    steps = [{ name = "fetch", pull = "{{run}}", latest = "*{{epoch}}*.pt" }, { local = "cat {{fetch}} > seen.txt" }]
"""


def test_collect_process_upload_rejoins_a_live_job_and_continues_at_the_failed_step(lab, client, host):
    client.write("offsite.toml", PREPARE)
    client.write("merge.sh", "exit 7")
    collected = lab.board / "collected"
    (lab.board / "go-peg").touch()
    words = ["pipeline", "prepare", "--skip", "door"]
    first = client.spawn(*words).wait_for("offsite stop prepare-collect-lid")
    wait_until(lambda: collected.read_text().split() == ["peg", "lid"], "the second job")
    first.interrupt()
    first.wait().check(130)

    second = client.spawn(*words).wait_for("Rejoining prepare-collect-lid")
    (lab.board / "go-lid").touch()
    assert "Step process failed" in second.wait().check(7).stderr

    client.write("merge.sh", 'for run; do cat "$run/episodes.txt"; done > all.txt')
    client.run(*words).check()
    assert host.path("~/data/all.txt").read_text() == "peg 1e3\nlid 7\n"
    client.run("pipeline", "prepare", "--only", "process,lid").check()
    assert (client.project / "all.txt").read_text() == "lid 7\n"
    assert collected.read_text().split() == ["peg", "lid"]
    assert "(done)" not in client.run(*words, "--dry-run").check().stdout


CHAIN = f"""
    [jobs.pre]
    on = "gpu-1"
    command = "touch {BOARD}/pretrained; echo weights > outputs/last.pt"

    [jobs.fine]
    on = "gpu-1"
    data = ["words.txt"]
    command = "cat words.txt {{{{init}}}} {{{{more}}}}"

    [[pipelines.all.steps]]
    job = "pre"

    [[pipelines.all.steps]]
    name = "fetch"
    pull = "{{{{pre.run}}}}"
    latest = "*.pt"

    [[pipelines.all.steps]]
    job = "fine"
    options.vars = {{ init = "{{{{pre}}}}/outputs/last.pt", more = "{{{{fetch}}}}" }}
"""


@pytest.mark.parametrize("on", ["gpu-1", "local"])
def test_a_job_gets_the_files_of_earlier_steps_beside_its_own_data(client, host, on):
    client.write("offsite.toml", CHAIN + f'    on = "{on}"')
    client.write("words.txt", "words\n")
    client.write(".gitignore", "words.txt\n")
    assert client.run("pipeline", "all").check().stdout.endswith("words\nweights\nweights\n")


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ('data = ["words.txt"]', 'in_place = "~"', "in_place"),
        ('data = ["words.txt"]', 'cwd = "src"', "`cwd`"),
        (
            'job = "pre"',
            'job = "pre"\noptions.pull = false\n[[pipelines.all.steps]]\nlocal = "true"',
            "not brought home",
        ),
        ('latest = "*.pt"', 'to = "../models"', "outside the project"),
    ],
)
def test_files_that_cannot_reach_a_job_are_refused_before_the_first_step(lab, client, host, old, new, why):
    client.write("offsite.toml", CHAIN.replace(old, new))
    client.run("pipeline", "all").refused(2, "cannot be sent", why)
    assert not (lab.board / "pretrained").exists()


def test_a_step_that_is_a_sweep_repeats_only_its_failed_trials(lab, client):
    command = f"echo {{{{n}}}} >> {BOARD}/starts; test {{{{n}}}} = 1 -o -e {BOARD}/mended"
    steps = '[{ job = "try", options.grid.n = [1, 2] }, { local = "echo {{try.run}} > name" }]'
    client.write("offsite.toml", f'jobs.try.command = "{command}"\npipelines.p.steps = {steps}')
    client.run("pipeline", "p").check(1)
    (lab.board / "mended").touch()
    client.run("pipeline", "p").check()
    assert sorted((lab.board / "starts").read_text().split()) == ["1", "2", "2"]
    assert (client.project / "name").read_text().startswith("p-try-")


def test_a_skipped_item_that_a_later_step_needs_is_explained(client):
    steps = '[{ job = "collect", each = "tasks" }, { local = "echo {{collect}}" }]'
    lists = 'pipelines.p.lists.tasks = ["a", "b"]'
    client.write("offsite.toml", f'jobs.collect.command = "true"\n{lists}\npipelines.p.steps = {steps}')
    client.run("pipeline", "p", "--skip", "collect/b").refused(2, "{{collect}}", "Each item", "--skip ITEM")


def test_fetch_by_wandb_name_then_evaluate(client, host):
    client.write("offsite.toml", EVALUATE)
    train = "echo wandb: Syncing run sunny-7; mkdir -p outputs/1/2; echo weights > 'outputs/1/2/my last.pt'"
    client.run("run", "--on", host.name, "-o", "pull=false", "sh", "-c", train).check()
    assert "uses {{run}}, which has no value" in client.run("pipeline", "evaluate").check(2).stderr
    client.run("pipeline", "evaluate", "--set", "run=sunny-7").check()
    assert (client.project / "seen.txt").read_text() == "weights\n"


@pytest.mark.parametrize(
    ("skip", "only", "expected"),
    [
        ([], [], "a/x a/y b c/x c/y"),
        (["x", "b"], [], "a/y c/y"),
        (["a/y"], [], "a/x b c/x c/y"),
        ([], ["y"], "a/y b c/y"),
        ([], ["c", "x"], "c/x"),
        ([], ["b", "a/x"], "a/x b"),
    ],
)
def test_steps_and_items_are_left_out(skip, only, expected):
    steps = [{"job": "a", "each": "l"}, {"name": "b", "local": "true"}, {"job": "c", "each": ["x", "y"]}]
    pipeline = read_pipeline({"lists": {"l": ["x", "y"]}, "steps": steps}, "file")
    assert [task.name for task in Selection(pipeline, skip, only).tasks] == expected.split()


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([], "no list of `steps`"),
        ([{"job": "a"}, {"jobb": "a"}], "step 2: unknown key `jobb`"),
        ([{"job": "a", "local": "b"}], "exactly one thing"),
        ([{"local": "a", "on": "b"}], "`on` does not go with `local`"),
        ([{"local": "a"}, {"local": "b"}], "two steps are named `local`"),
        ([{"job": "a", "each": "tasks"}], "no lists.tasks"),
        ([{"job": "a", "options": {"time": 5}}], "no unit"),
        ([{"job": "b"}], "no step or item `a`"),
    ],
)
def test_a_mistake_is_found_before_the_first_step(steps, message):
    with pytest.raises(UsageError, match=message):
        Selection(read_pipeline({"steps": steps}, "file"), ["a"], [])
