"""The API in a real IPython kernel."""

import json

from lab import gate

import offsite

DRIVER = """
    import json, sys, time
    from jupyter_client.manager import start_new_kernel

    manager, kernel = start_new_kernel(startup_timeout=120)

    def cell(code, interrupt=False):
        shown = {}

        def hear(message):
            shown.update(message["content"].get("data", {}))
            if message["msg_type"] == "stream":
                shown["stream"] = shown.get("stream", "") + message["content"]["text"]
                if interrupt and "status.watch answered" in message["content"]["text"]:
                    manager.interrupt_kernel()

        reply = kernel.execute_interactive(code, output_hook=hear, timeout=120)["content"]
        return {**shown, "error": reply.get("ename")}

    def tab(text):
        kernel.complete(text)
        return sorted(match.rpartition(".")[2] for match in kernel.get_shell_msg(timeout=120)["content"]["matches"])

    seen = {}
    try:
        cell("import offsite, os")
        seen["offsite"] = tab("offsite.")
        cell(LAUNCH)
        cell("os.environ['OFFSITE_DEBUG'] = '1'; import offsite.channel.connection as c; asked = []")
        cell("trace = c.Channel._trace; c.Channel._trace = lambda *a: (asked.append(a[1]), trace(*a))")
        seen |= {"run": tab("run."), "sweep": tab("sweep."), "shown": cell("run, sweep"), "help": cell("help(run)")}
        seen["asked"] = cell("asked")["text/plain"]
        seen["interrupted"] = cell("sweep.wait()", interrupt=True)["error"]
        seen["after"] = cell("sweep.state, sweep.stop()")["text/plain"]
        seen["table"] = cell("sweep.compare('loss')")
        seen["pandas"] = cell("import sys; 'pandas' in sys.modules")["text/plain"]
        seen["offsite_later"] = tab("offsite.")
    finally:
        manager.shutdown_kernel()
    print(json.dumps(seen))
"""


def public(kind):
    return [name for name in dir(kind) if not name.startswith("_")]


def test_tab_display_and_an_interrupt(client, host):
    launch = f"""
run = offsite.run("exit 3", on="gpu-1", name="r").wait()
sweep = offsite.sweep("echo loss=1; : {{{{a}}}}; " + {gate()!r}, grid=dict(a=["<b>&", "$x$"]), on="gpu-1", name="s")
"""
    seen = json.loads(client.python(f"\n    LAUNCH = {launch!r}" + DRIVER, timeout=280).check().stdout)

    assert seen["offsite"] == seen["offsite_later"] == offsite.__all__
    assert (seen["run"], seen["sweep"]) == (public(offsite.Run), public(offsite.Sweep))
    assert seen["shown"]["text/plain"].startswith("(<Run r on gpu-1: failed, exit code 3>, <Sweep s: ")
    assert "Replaces its note" in seen["help"]["stream"] and seen["asked"] == "[]"
    assert seen["interrupted"] == "KeyboardInterrupt" and seen["after"] == "('running', <Sweep s: 2 stopped>)"
    assert "<td>&lt;b&gt;&amp;</td>" in seen["table"]["text/html"] and "<b>&" in seen["table"]["text/plain"]
    assert seen["pandas"] == "False"
