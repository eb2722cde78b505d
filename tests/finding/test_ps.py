"""The table of `ps`, and its filters."""

import json
import re

from lab import bash, gate

TRAIN = """
    import sys
    rate = float(sys.argv[sys.argv.index("--lr") + 1])
    print("acc=0.1\\nacc=" + ("nan" if rate > 1 else str(rate * 2)))
    sys.exit(rate == 0.4)
"""


def table(text):
    header, *lines = text.splitlines()
    starts = [match.start() for match in re.finditer(r"\S+", header)]
    rows = [[line[start:end].strip() for start, end in zip(starts, [*starts[1:], None], strict=True)] for line in lines]
    return {row[0]: dict(zip(header.split(), row, strict=True)) for row in rows}


def test_rows_tell_runs_apart_and_filters_find_them(lab, client):
    client.write("train.py", TRAIN)
    run, train = ["run", "--metric", "max:acc", "--name"], ["python3", "train.py", "--epochs", "3", "--lr"]
    client.run(*run, "base", "--tag", "paper", "--note", "The Figure 2 run", *train, "0.1").check()
    client.run(*run, "wild", "--tag", "paper", "--tag", "bad", "--set", "lr=5", *train, "{{lr}}", "--amp").check()
    client.run(*run, "s", "--grid", "lr=0.2,0.3,0.4,7", "--tag", "scan", *train, "{{lr}}").check(1)
    client.run(*run, "live", "-d", *bash("echo acc=0.5", gate())).check()
    client.wait_for_log("live", "acc")

    rows = table(client.run("ps").check().stdout)
    assert {name: (row["acc"], row["COMMAND"], row["NOTE"]) for name, row in rows.items()} == {
        "base": ("0.2", "train lr=0.1", "[paper] The Figure 2 run"),
        "wild": ("NaN", "train lr=5 amp=true", "[paper, bad]"),
        "s/*": ("0.6", "train lr=0.2,0.3,0.4,7", "3 succeeded, 1 failed; [scan]"),
        "live": ("0.5", "bash", ""),
    }
    assert re.fullmatch(r"\d+[sm]", rows["base"]["AGE"])
    assert [row["COMMAND"] for row in table(client.run("ps", "s").stdout).values()][:2] == [
        "train lr=0.2",
        "train lr=0.3",
    ]
    narrow = client.sh("stty cols 80; NO_COLOR=1 offsite ps", terminal=True).stdout
    assert max(map(len, narrow.splitlines())) <= 80 and "3 succeeded, 1 fa" in narrow and "train lr=0.1" in narrow

    def found(*filters):
        return " ".join(each["name"] for each in client.json("ps", *filters))

    assert found("--tag", "paper") == "base wild"
    assert found("--tag", "paper", "--tag", "bad") == "wild"
    assert found("--state", "failed,running") == "s/02 live"
    assert found("--grep", "figure 2") == found("--grep", "--lr 0.1") == found("--grep", "lr=0.1") == "base"
    assert found("s", "--grep", "lr=0.", "--state", "succeeded", "--since", "2w") == "s/00 s/01"
    assert found("--since", "0") == "live"
    assert "3 succeeded, of 4" in client.run("ps", "--state", "succeeded").stdout
    nothing = client.run("ps", "--tag", "papre").check()
    assert not nothing.stdout and "Did you mean the tag paper?" in nothing.stderr
    client.run("ps", "--state", "faild").refused(2, "faild", "Did you mean `failed`")
    client.run("ps", "--state", "COMPLETED").refused(2, "Did you mean `succeeded`")
    client.run("ps", "--tag", "paper,bad").refused(2, "comma")
    client.run("ps", "--since", "2").refused(2, "no unit")
    client.run("stop", "live").check()


def test_the_order_of_runs_does_not_decide_what_is_best(client):
    for name, metric in (("a", "max:acc"), ("b", "acc")):
        client.run("run", "--name", name, "--metric", metric, "echo", "acc=1 acc=2").check()
    for names in ("ab", "ba"):
        assert [row["metrics"]["acc"]["best"] for row in client.json("compare", *names)] == [2, 2]


def test_a_host_that_does_not_answer_is_not_said_to_have_no_runs(client, host):
    client.configure('[targets.box]\nkind = "ssh"\nhosts = ["gpu-1"]')
    host.power_off()
    assert "was found on the hosts that answered" in client.run("ps").stderr


def test_filters_reach_past_the_recent_runs_and_a_label_makes_no_run_recent(client):
    client.run("run", "--name", "first", "true").check()
    runs = client.home / ".offsite/projects/project/runs"
    identity = json.loads((runs / "first/run.json").read_text())["id"]
    client.run("run", "--name", "later", "true").check()
    later = json.loads((runs / "later/run.json").read_text())["id"]
    copy = (
        f"cp -r later c$n && sed -i s/{later}/$n/ $(find c$n -name '*.json') && touch -d '2 seconds' c$n/summary.json"
    )
    client.sh(f"cd {runs}; for n in {{10..30}}; do {copy}; done").check()

    client.run("tag", "first", "needle").check()

    assert identity not in [run["id"] for run in client.json("ps")] and len(client.json("ps")) == 20
    assert [run["id"] for run in client.json("ps", "--tag", "needle")] == [identity]
