"""offsite.Executor, from scripts on real hosts."""

import textwrap

import pytest
from lab import BOARD, PYTHON, SHORT_SECONDS, VENV, need, python36, wait_until
from lab.google import ARCHIVE

WORK = f"""
    import os, signal, socket, sys, time

    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)

    def square(x):
        return x * x

    def divide(a, b):
        return a / b

    def where(*_):
        return socket.gethostname(), os.environ["OFFSITE_RUN"], sys.version_info[:2]

    def held(gate="go", value=None):
        print("holding", flush=True)
        while not os.path.exists("{BOARD}/" + gate):
            time.sleep(0.05)
        return value

    def odd():
        raise Odd("a", "b")
"""
START = f"""
import asyncio, concurrent.futures as cf, os, sys, threading, time, warnings
import offsite, work

def until(condition):
    while not condition():
        time.sleep(0.02)

def release(gate="go"):
    open("{BOARD}/" + gate, "w").close()

def error_of(action, *arguments, **keywords):
    try:
        action(*arguments, **keywords)
    except BaseException as error:
        return error
    raise AssertionError("nothing was raised")
"""


def script(client, code, **options):
    """Runs it as a file, beside the module `work`, and returns the lines that it prints."""
    if not (client.project / "work.py").exists():
        client.write("work.py", WORK)
    client.write("main.py", START + textwrap.dedent(code))
    return client.start(PYTHON, "main.py").wait(options.get("timeout", 200)).check().stdout.splitlines()


def test_calls_return_and_raise_on_every_target_and_a_later_process_finds_them(site):
    printed = script(
        site.client,
        f"""
        with offsite.Executor(on="{site.target}", name="calls", results=["*.pt"]) as executor:
            futures = executor.submit_all(work.divide, [6, 1], [3, 0]) if "{site.kind}" != "tpu" else [
                executor.submit(work.divide, 6, 3), executor.submit(work.divide, 1, 0)]
        good, bad = futures
        assert isinstance(good, cf.Future) and good.done() and good.exception() is None
        error = error_of(bad.result)
        assert error is bad.exception() and "return a / b" in str(error.__cause__), error.__cause__
        print(good.result(), type(error).__name__, good.run.state, bad.run.state)
        print(good.run.name, bad.run.name)
        """,
    )
    assert printed[0] == "2.0 ZeroDivisionError succeeded failed"
    good, bad = printed[1].split()
    later = f"print(offsite.get('{good}').result(), repr(error_of(offsite.get('{bad}').result)))"
    assert script(site.client, later) == ["2.0 ZeroDivisionError('division by zero')"]


def test_the_standard_functions_work_on_its_futures(client, host):
    printed = script(
        client,
        """
        executor = offsite.Executor(on="gpu-1", gpus=1)
        slow, quick = executor.submit(work.held, value=1), executor.submit(work.square, x=3)
        assert cf.wait([slow, quick], return_when=cf.FIRST_COMPLETED) == ({quick}, {slow})
        assert isinstance(error_of(slow.result, 0.01), TimeoutError) and slow.running() and not slow.cancel()
        bad = executor.submit(work.divide, 1, 0)
        assert cf.wait([slow, bad], return_when=cf.FIRST_EXCEPTION).done == {bad}
        slow.add_done_callback(lambda future: print("callback", future.result()))

        async def main():
            waiting = [asyncio.wrap_future(each) for each in (slow, quick, bad)]
            release()
            return await asyncio.gather(*waiting, return_exceptions=True)

        print(asyncio.run(main()))
        futures = executor.submit_all(work.square, range(6))
        futures.reverse()
        print(sorted(each.result() for each in cf.as_completed(futures)), futures[0].result())
        print(list(executor.map(pow, [2, 3], [5, 2, 7])), list(executor.map(pow, [], [])))
        executor.shutdown()
        print(repr(error_of(executor.submit, pow, 1, 2)))
        """,
    )
    assert printed == [
        "callback 1",
        "[1, 9, ZeroDivisionError('division by zero')]",
        "[0, 1, 4, 9, 16, 25] 25",
        "[32, 9] []",
        "RuntimeError('cannot schedule new futures after shutdown')",
    ]


def test_what_the_script_defines_travels_by_value_and_comes_back_as_the_same_class(client, host):
    printed = script(
        client,
        """
        import dataclasses

        @dataclasses.dataclass
        class Config:
            lr: float

        class Diverged(Exception):
            pass

        SCALE = 10

        def train(config):
            if config.lr > 1:
                raise Diverged(config.lr)
            return Config(work.square(config.lr) * SCALE), sys.argv[1:], lambda: SCALE

        executor = offsite.Executor(on="gpu-1", gpus=1)
        good, bad = executor.submit_all(train, [Config(0.5), Config(2)])
        config, arguments, closure = good.result()
        assert config == Config(2.5) and arguments == [] and closure() == 10
        assert type(bad.exception()) is Diverged and "raise Diverged(config.lr)" in str(bad.exception().__cause__)
        print(bad.run.logs().splitlines()[-1])
        """,
    )
    assert printed == ["Diverged: 2"]


def test_another_python_runs_a_function_by_name_and_refuses_bytecode(lab, client):
    need(python36(), "Python 3.6")
    lab.add_host("old", python="3.6")
    printed = script(
        client,
        """
        executor = offsite.Executor(on="old")
        print(executor.submit(work.where).result()[2])
        for future in (executor.submit(lambda: 1), executor.submit(work.where, lambda: 1)):
            print(future.exception().code, future.exception().fact)
        """,
    )
    assert printed[0] == "(3, 6)"
    assert len(printed) == 3 and all(
        line.startswith("python_version") and "cpython 3.6" in line for line in printed[1:]
    )


def test_a_queued_call_keeps_its_code_and_can_be_cancelled(lab, client):
    lab.add_host("gpu-1", gpus=1)
    printed = script(
        client,
        """
        executor = offsite.Executor(on="gpu-1", gpus=1, name="c")
        first, kept, dropped = executor.submit(work.held), executor.submit(work.square, 4), executor.submit(abs, 1)
        source = open("work.py").read()
        open("work.py", "w").write(source.replace("x * x", "x + x"))
        assert dropped.cancel() and dropped.cancelled() and dropped.run.state == "stopped"
        assert cf.wait([dropped], timeout=0).done and isinstance(error_of(dropped.result), cf.CancelledError)
        late = executor.map(work.square, [1, 2], timeout=0)
        assert isinstance(error_of(next, late), TimeoutError)
        print([run.state for run in offsite.runs("c-4")])
        first.run.stop()
        print(first.exception().code, kept.result(), kept.run.name)

        busy, waiting = executor.submit(work.held), executor.submit_all(work.square, range(3))
        executor.shutdown(wait=False, cancel_futures=True)
        print(busy.cancelled(), [each.cancelled() for each in waiting])
        release()
        busy.result()
        """,
    )
    assert printed == ["['stopped', 'stopped']", "stopped 16 c-2", "False [True, True, True]"]


def test_no_end_without_a_result_passes_for_one(client):
    printed = script(
        client,
        """
        import signal

        def returns_when_told():
            signal.signal(signal.SIGTERM, lambda *_: release("told"))
            return work.held("told", "half done")

        executor = offsite.Executor()
        stopped = executor.submit(returns_when_told)
        until(lambda: "holding" in stopped.run.logs())
        stopped.run.stop()
        for future in (
            stopped,
            executor.submit(os._exit, 0),
            executor.submit(sys.exit, 0),
            executor.submit(os.abort),
            executor.submit(work.odd),
            executor.submit(threading.Lock),
        ):
            error = future.exception()
            said = str(error).splitlines()[0].replace(future.run.name, "R")
            print(type(error).__name__, getattr(error, "code", ""), said)
        """,
    )
    assert printed[:5] == [
        "OffsiteError stopped R has no result, because it ended as stopped.",
        "OffsiteError no_result R has left no result.",
        "OffsiteError call_failed R raised SystemExit: 0",
        "OffsiteError exited R has no result, because it ended as failed.",
        "OffsiteError call_failed R raised Odd: ab",
    ]
    assert printed[5].startswith("PicklingError  The function returned, but its result cannot be pickled")


def test_only_result_unpickles(client, host):
    printed = script(
        client,
        """
        class Marks:
            def __reduce__(self):
                return os.mkdir, ("unpickled",)

        future = offsite.Executor(on="gpu-1", pull=True).submit(Marks)
        cf.wait([future]), repr(future), future.run.pull(), future.run.info(), os.system("offsite show >/dev/null")
        print(os.path.exists("unpickled"), future.result(), future.result(), os.path.exists("unpickled"))
        """,
    )
    assert printed == ["False None None True"]


def test_a_call_that_is_cut_by_its_time_limit_follows_attempts(client, slurm):
    client.configure('[targets.cluster]\nkind = "slurm"\nhost = "hpc"')
    printed = script(
        client,
        f"""
        def train():
            if os.path.exists("last.pt"):
                return "attempt " + os.environ["OFFSITE_ATTEMPT"]
            open("last.pt", "w").close()
            work.held()

        keys = dict(on="cluster", time="{SHORT_SECONDS}s", checkpoint="*.pt")
        twice, once = offsite.Executor(attempts=2, **keys).submit(train), offsite.Executor(**keys).submit(train)
        print(twice.result(), once.exception().fact.replace(once.run.name, "R"))
        print(once.run.resume().result())
        """,
    )
    assert printed == ["attempt 2 R has no result, because it ended as timed_out.", "attempt 2"]


def test_a_map_is_one_submission_and_one_thread_follows_all(client, slurm):
    client.configure('[targets.cluster]\nkind = "slurm"\nhost = "hpc"')
    printed = script(
        client,
        """
        executor = offsite.Executor(on="cluster", gpus=1)
        futures = executor.submit_all(work.held, ["go"] * 12, range(12))
        futures.append(offsite.Executor(on="cluster").submit(work.held, value=12))
        until(lambda: sum(each.running() for each in futures) >= 8)
        print(sum(thread.name == "offsite-futures" for thread in threading.enumerate()), threading.active_count() < 12)
        release()
        print([each.result() for each in futures] == list(range(13)))
        until(lambda: all(thread.name != "offsite-futures" for thread in threading.enumerate()))
        """,
    )
    assert printed == ["1 True", "True"]
    assert len(slurm.calls("sbatch")) == 2


@pytest.mark.parametrize("shared_home", [False, True])
def test_a_map_uses_a_whole_pool(lab, client, shared_home):
    for name in ("a", "b"):
        lab.add_host(f"gpu-{name}", gpus=1, shared_home=shared_home)
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["gpu-*"]')
    printed = script(
        client,
        """
        def call(number):
            return work.held(value=number) if number == 0 else (number, work.where()[0])

        first, *others = offsite.Executor(on="lab", gpus=1).submit_all(call, range(6))
        results = [each.result() for each in others]
        print([number for number, _ in results], len({host for _, host in results}), first.done())
        release()
        print(first.result())
        """,
    )
    assert printed == ["[1, 2, 3, 4, 5] 1 False", "0"]


def test_futures_outlast_a_dropped_connection_and_notice_a_lost_or_removed_run(lab, client, host):
    client.write("work.py", WORK)
    client.write(
        "main.py",
        START
        + textwrap.dedent(
            """
            executor = offsite.Executor(on="gpu-1", gpus=1, name="c")
            survivor, lost, removed = (executor.submit(work.held, gate, 1) for gate in ("go", "never", "never"))
            print("launched", flush=True)
            print(survivor.result(), flush=True)
            print(removed.exception().code in ("stopped", "no_run"), flush=True)
            print(lost.exception().fact)
            """
        ),
    )
    process = client.start(PYTHON, "main.py").wait_for("launched")
    host.drop_connections()
    client.run("rm", "--force", "c-3").check()
    (lab.board / "go").touch()
    process.wait_for("1\nTrue")
    host.reboot()
    assert process.wait().check().stdout.splitlines()[-1] == "c-2 has no result, because it ended as lost."


def test_ctrl_c_detaches_and_the_call_needs_no_client(lab, client, host):
    client.write("work.py", WORK)
    code = "with offsite.Executor(on='gpu-1', name='long') as e: e.submit(work.held, value=7); print('in', flush=True)"
    process = client.start(PYTHON, "-c", START + code).wait_for("in\n")
    client.wait_for_log("long", "holding")
    process.interrupt()
    assert "These carry on until `offsite stop` ends them: long." in process.wait().stderr
    (lab.board / "go").touch()
    assert script(client, "print(offsite.get('long').result())") == ["7"]


def test_a_call_is_resumed_moved_and_repeated_like_any_run(client, pool):
    script(client, "offsite.Executor(on='gpu-1', name='c').submit(work.where, 5).result()")
    client.run("resume", "c", "--", "--lr").refused(2, "takes no further words")
    assert "as they were submitted" in client.run("resume", "c", "--sync", "--on", "gpu-2").check().stderr
    client.run("clean").check()
    client.run("rerun", "c", "--name", "again", "--on", "gpu-3").check()
    assert client.show("again")["command_name"] == "where"
    printed = script(client, "print(offsite.get('c').result()[:2], offsite.get('again').result()[:2])")
    assert printed == ["('gpu-2', 'c') ('gpu-3', 'again')"]
    assert not list((client.home / ".cache/offsite/calls").iterdir())


def test_a_used_name_is_set_aside_and_arguments_become_settings(client):
    code = """
        with warnings.catch_warnings(record=True) as said:
            results = list(offsite.Executor(name="m").map(work.divide, [{}, 9], [3, 3]))
        print(results, [str(each.message)[:22] for each in said])
    """
    assert script(client, code.format(3)) == ["[1.0, 3.0] []"]
    assert script(client, code.format(6)) == ["[2.0, 3.0] ['The earlier m on local']"]
    assert [row["settings"] for row in client.json("compare", "m")] == [{"a": "6"}, {"a": "9"}]


def test_modules_come_from_the_snapshot_wherever_the_script_is(client):
    client.write("offsite.toml", '[jobs.train]\ncommand = "false"\nenv = { COLOUR = "red" }')
    client.write("src/pkg/__init__.py", "import os\ndef about(): return __file__, os.environ['COLOUR'], os.getcwd()")
    client.write(
        "tools/go.py",
        """
        import offsite, pkg, sys
        file, colour, cwd = offsite.Executor(job="train").submit(pkg.about).result()
        print("/.offsite/" in file, colour, cwd.endswith("/tools"))
        print(offsite.Executor().submit(lambda: sys.prefix).result())
        """,
    )
    result = client.start(PYTHON, "go.py", cwd="tools", env={"PYTHONPATH": "../src", "PATH": "/usr/bin:/bin"}).wait()
    assert result.check().stdout.splitlines() == ["True red True", str(VENV)]


def test_calls_in_place_do_not_mix(client):
    code = "print(list(offsite.Executor(in_place=os.getcwd(), parallel=3).map(work.square, range(3))))"
    assert script(client, code) == ["[0, 1, 4]"]


def test_under_torchrun_the_first_rank_gives_the_value_and_any_rank_the_exception(client, host):
    printed = script(
        client,
        f"""
        def train(failing):
            if os.environ["RANK"] == failing:
                raise KeyError(failing)
            return work.held("never") if failing else (os.environ["RANK"], os.environ["WORLD_SIZE"])

        executor = offsite.Executor(on="gpu-1", gpus=2, launcher="torchrun", venv="{VENV}")
        good, bad = executor.submit_all(train, ["", "1"])
        print(good.result(), repr(bad.exception()))
        """,
    )
    assert printed == ["('0', '2') KeyError('1')"]


def test_what_cannot_be_done_is_refused_before_anything_starts(client):
    printed = script(
        client,
        """
        import itertools

        executor = offsite.Executor(snapshot_limit="1M")
        for error in (
            error_of(offsite.Executor, timeout_min=5),
            error_of(offsite.Executor, max_workers=2),
            error_of(offsite.Executor, grid={"a": [1, 2]}),
            error_of(offsite.Executor, time=5),
            error_of(executor.submit, work.square, threading.Lock()),
            error_of(executor.submit, len, bytes(2**21)),
            error_of(executor.map, work.square, itertools.count()),
        ):
            assert isinstance(error, offsite.UsageError), error
            print(str(error).replace("\\n", " "))
        offsite.run("true").wait()
        print(len(offsite.runs()), error_of(offsite.get().result).code)
        """,
    )
    expected = [
        "timeout_min",
        "max_workers",
        "grid",
        "time",
        "cannot be pickled",
        "over the limit",
        "10,000",
        "1 no_call",
    ]
    assert all(word in line for word, line in zip(expected, printed, strict=True)), printed


def test_a_budget_holds_for_calls(client, host):
    client.configure("[budget]\ngpu_hours = 3")
    printed = script(
        client,
        """
        executor = offsite.Executor(on="gpu-1", gpus=1, time="1h")
        print(error_of(executor.map, work.square, range(4)).code, offsite.runs(), list(executor.map(abs, [-1, 2])))
        print(offsite.usage()["budget"][0]["limit"], offsite.usage()["gpu_hours"] > 0)
        """,
    )
    assert printed == ["over_budget [] [1, 2]", "3.0 True"]


def test_the_commands_describe_a_call_and_not_its_runner(client):
    script(client, "e = offsite.Executor(name='c'); e.submit(work.divide, 1, 0).exception(); e.submit(abs, 1).result()")
    shown = client.run("show", "c").output
    assert "a call of divide, with a=1, b=0" in shown and "submit the call again" in shown and "runner" not in shown


def test_child_processes_and_checkpoints_find_what_the_script_defines(client):
    printed = script(
        client,
        """
        import dataclasses, multiprocessing, pickle

        @dataclasses.dataclass
        class Outcome:
            size: int

        def main(outcome):
            return Outcome(outcome.size + 1)

        def train(method, start):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pickle.loads(pickle.dumps(pool.apply(main, [start])))

        results = offsite.Executor(name="m").map(train, ["fork", "spawn", "forkserver"], [Outcome(1)] * 3)
        print(list(results) == [Outcome(2)] * 3)
        """,
    )
    assert printed == ["True"]
    assert script(client, "print(offsite.get('m/01').result())") == ["Outcome(size=2)"]


def test_a_module_that_submits_as_it_is_imported_launches_no_chain_of_runs(client):
    client.write(
        "study.py",
        """
        import os, offsite
        def fit(): pass
        assert len(offsite.runs()) < 3
        future = offsite.Executor().submit(fit)
        """,
    )
    assert script(client, "import study; print(study.future.exception().code, len(offsite.runs()))") == [
        "submits_on_import 1"
    ]


def test_a_call_can_launch_calls_from_a_rank(client):
    code = """
        def outer():
            return list(offsite.Executor().map(abs, [-1, -2]))

        print(offsite.Executor(env={"LOCAL_RANK": "0"}).submit(outer).result())
    """
    assert script(client, code) == ["[1, 2]"]


def test_a_callback_may_submit_and_cannot_hold_up_the_other_futures(client, host):
    printed = script(
        client,
        """
        executor, later = offsite.Executor(on="gpu-1", gpus=1, name="c"), []

        def go_on(_):
            later.append(executor.submit(work.held, "second", 2))
            print(error_of(later[0].result).code)
            release("second")
            sys.exit(1)

        first = executor.submit(work.held)
        first.add_done_callback(go_on)
        print("--replace" in str(error_of(offsite.Executor(on="gpu-1", name="c").submit, abs, 1)))
        release()
        until(lambda: later)
        print(later[0].result())
        """,
    )
    assert printed == ["False", "would_block", "2"]


def test_the_exception_of_a_node_with_a_disk_of_its_own_comes_back(client, pool):
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["gpu-*"]')
    code = """
        def train():
            return {}["one"] if os.environ["OFFSITE_NODE_RANK"] == "1" else work.held("never")

        future = offsite.Executor(on="lab", gpus=1, nodes=2).submit(train)
        print(repr(future.exception()), repr(error_of(offsite.get(future.run.name).result)))
    """
    assert script(client, code) == ["KeyError('one') KeyError('one')"]


def test_a_preempted_call_goes_on_on_a_new_machine_with_its_data(lab, client, cloud):
    client.configure(f'[targets.vm]\nkind = "gce"\nspot = true\ngpus = "l4"\ntime = "1h"\narchive = "{ARCHIVE}"')
    client.write("work.py", WORK)
    client.write("set/a", "data")
    code = """
        def train():
            if not os.path.exists("last.pt"):
                open("last.pt", "w").close()
                release("saved")
                work.held("never")
            return os.environ["OFFSITE_ATTEMPT"], open("set/a").read()

        print(*offsite.Executor(on="vm", attempts=2, data="set").submit(train).result())
    """
    process = client.start(PYTHON, "-c", START + textwrap.dedent(code))
    wait_until((lab.board / "saved").exists, "the first attempt")
    cloud.preempt(*cloud.machines())
    result = process.wait().check()
    assert result.stdout == "2 data\n" and "Deleted" in result.stderr and not cloud.machines()
