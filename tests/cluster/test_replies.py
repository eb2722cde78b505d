"""The parsers, on replies of real schedulers where a capture exists."""

import json

import pytest
from lab import SAMPLES

from offsite.agent.schedulers.batch.listing import describe_partition
from offsite.backends.pbs.agent import replies as pbs_replies
from offsite.backends.slurm.agent import replies as slurm_replies

captured = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the captured replies are not part of the project")


def sample(name):
    return (SAMPLES / name).read_text()


@pytest.mark.parametrize(
    ("stdout", "expected"),
    [
        ("123;alpha\n", ("123", "alpha")),
        ("Submitted batch job 123 on cluster alpha\n", ("123", "alpha")),
        ("You have used 80 of 100 hours\n77\nMaintenance on day 5\n", ("77", None)),
        ("Maintenance on day 5\n", None),
    ],
)
def test_only_a_whole_line_is_a_job_id(stdout, expected):
    assert slurm_replies.parse_submission(stdout) == expected


def test_slurm_states():
    rows = ["1|CANCELLED by 1234", "2|CANCELLED+", "3|TIMEOUT", "4|FAILED", "4.0|OUT_OF_MEMORY", "5|COMPLETED"]
    rows += ["5.0|CANCELLED", "6|EXPEDITING", "7_2|PREEMPTED"]
    jobs = slurm_replies.parse_accounting("".join(f"{row}|0:0|2025-10-23T10:01:23|Unknown|a|b\n" for row in rows))
    assert {job.id: (job.phase, job.cause) for job in jobs} == {
        "1": ("ended", "cancelled"),
        "2": ("ended", "cancelled"),
        "3": ("ended", "time_limit"),
        "4": ("ended", "out_of_memory"),
        "5": ("ended", None),
        "6": ("waiting", None),
        "7_2": ("ended", "preempted"),
    }


@pytest.mark.parametrize(
    ("reason", "code"),
    [
        ("Priority", "priority"),
        ("ReqNodeNotAvail, Reserved for maintenance", "nodes_down"),
        ("QOSMaxGRESPerUser", "quota"),
        ("QOSMaxWallDurationPerJobLimit", "blocked"),
        ("launch failed requeued held", "held"),
        ("SomethingNew", "pending"),
    ],
)
def test_a_wait_is_explained_and_keeps_slurms_word(reason, code):
    (job,) = slurm_replies.parse_queue(
        f"CLUSTER: a\n9_3|PENDING|{reason}|100|200|N/A|1-00:00:00|x|a|b.0123abcd-0-1,stdout=x\n"
    )
    assert (job.reason, job.start, job.limit, job.tag, job.element) == (code, 200, 86400, "0123abcd-0-1", 3)
    assert reason in job.message


@pytest.mark.parametrize(
    ("why", "cause"),
    [("", "cancelled"), (" DUE TO TIME LIMIT", "time_limit"), (" DUE to SIGNAL Terminated", "cancelled")],
)
def test_slurms_last_words(why, cause):
    assert slurm_replies.cause_in_log(f"error: *** JOB 5 ON n1 CANCELLED AT 2026-01-01T00:00:00{why} ***\n") == cause


def test_host_lists():
    assert slurm_replies.expand_hosts("x[09-10,12],y,r[1-2]n[3]") == ["x09", "x10", "x12", "y", "r1n3", "r2n3"]


@captured
@pytest.mark.parametrize(("version", "total", "free"), [("20.11", 48, 41), ("21.08", 16, 16), ("25.11", 101, 24)])
def test_gpus_of_three_slurm_versions(version, total, free):
    rows = [line.split() for line in sample(f"slurm/sinfo-{version}-gres.txt").splitlines()]
    nodes = "".join(f"p* n mix 1:00:00 1/1/0/2 {gres} {used}\n" * int(count) for count, gres, used in rows)
    (partition,) = slurm_replies.parse_partitions(nodes, "p|RUNNING|None\nq,p|PENDING|Priority\np|PENDING|Dependency\n")
    summary = describe_partition(partition)
    assert [summary[key] for key in ("gpus_total", "gpus_free", "running", "pending")] == [total, free, 1, 1]


def test_partitions_are_listed_with_the_default_first_whatever_order_sinfo_gives():
    rows = [f"{name} n idle 1:00:00 0/2/0/2 gpu:1 gpu:0\n" for name in ("long", "main*", "debug")]
    for order in (rows, rows[::-1]):
        assert [each.name for each in slurm_replies.parse_partitions("".join(order), "")] == ["main", "debug", "long"]


@captured
@pytest.mark.parametrize(
    ("name", "form", "phase", "detail"),
    [
        ("openpbs-23.06/running.qstat-f.txt", "pro", "running", None),
        ("openpbs-23.06/queued.qstat-f.txt", "pro", "waiting", "resources"),
        ("openpbs-23.06/held.qstat-f.txt", "pro", "waiting", "held"),
        ("openpbs-23.06/never-fits.qstat-f.txt", "pro", "waiting", "blocked"),
        ("openpbs-23.06/finished.qstat-x-f.txt", "pro", "ended", None),
        ("openpbs-23.06/failed.qstat-x-f.txt", "pro", "ended", None),
        ("openpbs-23.06/walltime.qstat-x-f.txt", "pro", "ended", "time_limit"),
        ("openpbs-23.06/deleted-running.qstat-x-f.txt", "pro", "ended", "cancelled"),
        ("openpbs-23.06/deleted-queued.qstat-x-f.txt", "pro", "ended", "cancelled"),
        ("pbs/torque-4.2-success.txt", "torque", "ended", None),
        ("pbs/torque-4.2-walltime.txt", "torque", "ended", "time_limit"),
        ("pbs/torque-raw-newlines-271.txt", "torque", "ended", "cancelled"),
    ],
)
def test_pbs_jobs(name, form, phase, detail):
    (job,) = pbs_replies.parse_jobs(sample(name), form)
    assert (job.phase, job.reason or job.cause) == (phase, detail)
    assert job.submitted


@captured
def test_other_pbs_replies():
    (never,) = pbs_replies.parse_jobs(sample("openpbs-23.06/never-fits.qstat-f.txt"), "pro")
    assert "(R: 99 A: 4 T: 4)" in never.message
    assert pbs_replies.form_in(sample("openpbs-23.06/version.txt")) == "pro"
    nodes = sample("openpbs-23.06/pbsnodes-a.txt")
    (queue,) = pbs_replies.parse_partitions(nodes, "Queue: workq\n    state_count = Queued:1 Held:1 Running:2\n")
    assert queue.nodes == [("gpu2", True, {"": 4}, {"": 0}, 14)]
    replies = json.loads(sample("pbs/replies.json"))
    ids = [pbs_replies.parse_submission(reply["stdout"]) for reply in replies[:4]]
    assert ids == ["1.srv", "10[].server1", "64842138", None]
    assert pbs_replies.ids_called(replies[4]["stderr"] + replies[5]["stderr"], "has finished") == {"973"}
