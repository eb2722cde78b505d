"""`top`, driven by Textual's pilot and in a real terminal."""

import inspect

from lab import bash, gate, held, wait_until

TITLE = "evil\x1b]0;owned\x07[bold]"


async def drive():
    """Runs on the client's machine, from its source text."""
    import asyncio

    from offsite.channel.client import Client
    from offsite.cli.top.app import Top
    from offsite.operations.runs.workspace import Workspace

    app = Top(Workspace(Client()), None)

    async def see(*texts):
        for _ in range(900):
            screen = "\n".join(strip.text for strip in app.screen._compositor.render_strips())
            if all(text in screen for text in texts):
                return screen
            await asyncio.sleep(0.05)
        raise AssertionError(f"expected {texts} on\n{screen}")

    async with app.run_test(size=(140, 44)) as pilot:
        screen = await see(
            "claimed by alice", "Log of live", "step 2 loss=0.25", "loss: 0.25 at step 2", "[bold]", "asking..."
        )
        assert "\x1b" not in screen and "\x07" not in screen
        await pilot.press("down")
        await see("Log of broken", "has no module nothing")
        await pilot.press("up", "s")
        await see("Stop live?")
        await pilot.press("n", "p")
        await see("running")
        while not any("Pulled" in note.message for note in app._notifications):
            await asyncio.sleep(0.05)
        await pilot.press("s", "y")
        await see("stopped")
        await pilot.resize_terminal(40, 12)
        await see("live", "Stop")


def test_top_shows_stops_and_pulls_while_another_host_hangs(lab, client, host):
    lab.add_host("slow", bashrc=gate("never"))
    host.gpus.change(3, used_mib=20000, utilization=97, processes=((4_000_000, TITLE, 20000),))
    client.run("run", "--on", "gpu-1", "--name", "broken", "python3", "-c", "import nothing").check(1)
    job = bash("echo saved > outputs/model", "echo step 1 loss=0.5", "echo step 2 loss=0.25", gate())
    client.detach("--on", "gpu-1", "--name", "live", *job)
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["slow", "gpu-1"]\ntimeout = "5m"')
    sessions = host.sessions()

    client.python(inspect.getsource(drive) + "import asyncio; asyncio.run(drive())").check()

    assert host.sessions() == sessions + 1
    assert client.result("live", "outputs/model") == "saved\n"
    lab.open_gate("never")


def test_top_opens_a_shell_in_a_real_terminal_and_comes_back(lab, client):
    client.run("top").refused(2, "needs a terminal")
    client.detach("--name", "x", *held())
    top = client.spawn("top", terminal=True).wait_for("ready")
    top.type("o")
    top.wait_for("\x1b[?1049l")
    top.type("echo in-$OFFSITE_RUN; exit\n")
    top.wait_for("in-x")
    wait_until(lambda: "Log of x" in top.stdout.partition("in-x")[2], top.result)
    top.type("q")
    top.wait().check()
    lab.open_gate()
