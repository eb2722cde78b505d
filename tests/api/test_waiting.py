"""Waiting for runs, following their logs, and what a waiting program does for them."""

import pytest
from api.programs import program, run_program
from cloud.conftest import targets
from lab import BOARD, PYTHON, wait_until

__all__ = ["targets"]


def start(client, text):
    return client.start(PYTHON, "-u", "-c", program(text))


def test_waiting_for_several_asks_each_host_once_and_can_return_at_the_first(client, pool):
    result = run_program(
        client,
        """
        runs = [offsite.run(held(f"r{n}"), on=f"gpu-{1 + n % 2}", gpus=0, name=f"r{n}") for n in range(6)]
        os.environ["OFFSITE_DEBUG"] = "1"
        assert refusal(offsite.wait, runs, timeout=0) == "timeout"
        del os.environ["OFFSITE_DEBUG"]

        threading.Timer(0.5, open_gate, ["r3"]).start()
        (ended,) = offsite.wait(runs, first=True)
        assert ended is runs[3] and offsite.wait(runs, first=True, timeout=0) == [ended]
        assert refusal(offsite.wait, runs, timeout="0.2s") == "timeout" and offsite.wait([]) == []
        for n in range(6):
            open_gate(f"r{n}")
        assert offsite.wait("r5", runs) == [runs[5], *runs[:5]]
        assert all("succeeded" in repr(run) for run in runs)
        """,
    )
    asked = sorted(line.split()[1] for line in result.stderr.splitlines() if line.startswith("debug:"))
    assert asked == ["gpu-1", "gpu-2"]


def test_a_pools_trials_are_awaited_beside_a_moved_run_and_a_silent_host(lab, client, pool):
    waiter = start(
        client,
        """
        sweep = offsite.sweep(HELD, grid=dict(a=range(6)), on="gpu-[12]", gpus=1, name="s")
        moved = offsite.run("[ $OFFSITE_ATTEMPT = 2 ]", on="gpu-1", gpus=0, name="m").wait()
        offsite.get("m").resume(on="gpu-2")
        silent = offsite.run(held("never"), on="gpu-3", name="q")
        assert offsite.wait(sweep, moved, silent, first=True) == [moved]
        assert repr(moved) == "<Run m on gpu-2: succeeded>"
        open_gate()
        assert offsite.wait(sweep, moved) == [*sweep, moved] and sweep.state == "succeeded"
        print("ended")
        while silent.info()["reachable"]:
            time.sleep(0.1)
        assert refusal(offsite.wait, silent, moved, timeout=0) == "timeout"
        assert refusal(silent.cause) == "unreachable"
        with said() as notices:
            assert [row["state"] for row in offsite.compare(moved, silent)] == ["succeeded", "running"]
        assert "gpu-3 does not answer." in notices
        """,
    )
    waiter.wait_for("ended")
    pool[2].change_host_key()
    pool[2].drop_connections()
    waiter.wait().check()
    pool[2].power_off()


def test_interrupted_waits_leave_no_session_behind_and_the_runs_go_on(client, pool):
    run_program(
        client,
        """
        import sys, traceback

        def watchers():
            return sum("wait_at" in str(traceback.extract_stack(frame)) for frame in sys._current_frames().values())

        def interrupt():
            while watchers() < 2:
                time.sleep(0.02)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        runs = [offsite.run(HELD, on=host, gpus=0) for host in ("gpu-1", "gpu-2")]
        for _ in range(12):
            with contextlib.suppress(KeyboardInterrupt):
                threading.Thread(target=interrupt).start()
                offsite.wait(runs)
            while watchers():
                time.sleep(0.02)
        assert [run.state for run in runs] == ["running"] * 2
        open_gate()
        assert [run.state for run in offsite.wait(runs)] == ["succeeded"] * 2
        """,
    )
    assert [host.logins() for host in pool[:2]] == [1, 1]  # sshd allows ten sessions in each


@pytest.mark.parametrize("kind", ["ssh", "slurm", "gce"])
def test_a_log_is_followed_line_by_line_through_attempts(request, kind):
    site = request.getfixturevalue(f"{kind}_site")
    run_program(
        site.client,
        f"""
        first = "printf 'one\\\\n10%%\\\\r\\\\303'; " + HELD + "; printf '\\\\251\\\\n'; exit 75"
        job = f"if [ $OFFSITE_ATTEMPT = 1 ]; then {{first}}; fi; printf 'two\\\\nend'"
        run = offsite.run(job, on={site.target!r}, gpus=0, attempts=2, retry_on=75)
        lines = run.follow()
        assert [next(lines), next(lines)] == ["one\\n", "10%\\r"] and not run.ended
        open_gate()
        assert list(lines) == ["\\xe9\\n", "two\\n", "end"] and "succeeded" in repr(run)
        assert run.logs(tail=1) == "end" and list(run.follow(tail=1)) == ["end"]
        assert refusal(run.logs, 3) == refusal(run.logs, tail=-1) == "bad_argument"
        """,
    )


def test_only_the_launching_object_carries_a_run_on_after_a_reboot(lab, client, host):
    waiter = start(
        client,
        """
        job = "[ $OFFSITE_ATTEMPT = 2 ] || " + held("never")
        runs = [offsite.run(job, on="gpu-1", name=name, attempts=2) for name in "abc"]
        print("launched")
        assert offsite.get("a").wait().state == "lost"
        assert runs[2].stop().wait().state == "lost"
        with said() as notices:
            assert [run.state for run in offsite.wait(runs)] == ["succeeded", "succeeded", "lost"]
        assert "a was lost, and has attempts left. Carrying on." in notices
        """,
    )
    waiter.wait_for("launched")
    for name in "abc":
        client.wait_for_state(name, "running")
    host.reboot()
    waiter.wait().check()
    assert [run["attempt"] for run in client.json("ps")] == [2, 2, 1]


def test_a_preempted_machine_is_replaced_and_none_is_left(lab, client, cloud, targets):
    waiter = start(
        client,
        f"""
        job = "echo $OFFSITE_ATTEMPT > outputs/n; [ $OFFSITE_ATTEMPT = 2 ] || (touch {BOARD}/up; " + held("never") + ")"
        run = offsite.run(job, on="vm", spot=True, attempts=2)
        print(run.wait().state, (run.pull() / "outputs/n").read_text())
        """,
    )
    wait_until((lab.board / "up").exists, "the first attempt")
    (first,) = cloud.machines()
    cloud.preempt(first)
    assert waiter.wait().check().stdout.split() == ["succeeded", "2"]
    cloud.wait_for()
