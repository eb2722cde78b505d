"""Webhooks, against servers on loopback and in the lab."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from lab import PYTHON, bash

from offsite.shared import notify
from offsite.shared.errors import OffsiteError, UsageError

VIEW = dict.fromkeys(notify.SENT_FIELDS) | {"project": "p", "name": "x", "state": "failed", "host": "h"}
VIEW |= {"started_at": 100, "ended_at": 3825, "message": "Bad <!channel> @everyone. Its last words: private\nand more"}
TEXT = "p/x failed on h after 1:02:05. Bad <!channel> @everyone."
PRINTING_SERVER = """
import http.server, sys
class Hook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.path, self.rfile.read(int(self.headers["Content-Length"])).decode(), flush=True)
        self.send_response(204)
        self.end_headers()
server = http.server.HTTPServer((sys.argv[1], 8099), Hook)
print("listening", flush=True)
server.serve_forever()
"""


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status is None:
            self.server.done.wait()
            return
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        server.posts, server.statuses, server.done = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/hush"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.done.set()
        server.shutdown()


def test_each_service_gets_its_shape_and_nobody_is_pinged(hook):
    for prefix in ("slack+", "discord+", "", "ntfy+"):
        notify.announce("$HOOK", VIEW, {"HOOK": prefix + hook.url.replace("//", "//me:pw@")})
    slack, discord, generic = (json.loads(body) for _, body in hook.posts[:3])
    assert slack == {"text": TEXT.replace("<", "&lt;").replace(">", "&gt;")}
    assert discord == {"content": TEXT, "allowed_mentions": {"parse": []}}
    assert (generic["text"], generic["run"]["state"]) == (TEXT, "failed")
    headers, body = hook.posts[3]
    assert (body.decode(), headers["Tags"], headers["Authorization"]) == (TEXT, "warning", "Basic bWU6cHc=")


def test_the_shape_follows_from_the_address():
    hosts = {"hooks.slack.com": "slack", "discord.com": "discord", "ntfy.sh": "ntfy", "notslack.com": "json"}
    assert {host: notify.read_address(f"https://{host}/a", {})[0] for host in hosts} == hosts


@pytest.mark.parametrize("setting", ["file:///hush", "hush", "https://a:port/hush", "https://a/hush\nX: y", "$UNSET"])
def test_a_bad_address_is_refused_without_being_repeated(setting):
    with pytest.raises(UsageError) as refusal:
        notify.read_address(setting, {})
    assert "hush" not in str(refusal.value)


def test_a_busy_service_is_asked_again(hook):
    hook.statuses = [429]
    notify.announce(hook.url, VIEW, {})
    assert len(hook.posts) == 2


@pytest.mark.parametrize(("status", "words"), [(404, "404"), (302, "302"), (None, "no answer|Timeout")])
def test_a_failure_is_reported_without_the_address(hook, monkeypatch, status, words):
    monkeypatch.setattr(notify, "PATIENCE_SECONDS", 10 if status else 0.2)
    hook.statuses = [status]
    with pytest.raises(OffsiteError, match=words) as failure:
        notify.announce(hook.url, VIEW, {})
    assert "hush" not in str(failure.value)


def test_the_host_announces_the_end_and_keeps_no_trace_of_a_secret_address(lab, client):
    host = lab.add_host("old", python="3.6")
    server = lab.serve(PYTHON, "-c", PRINTING_SERVER, lab.address).wait_for("listening")
    launch = ["run", "--on", "old", "--name", "x", "-o", "notify=$HOOK", *bash("exit 3")]
    client.run(*launch, env={"HOOK": "nonsense"}).refused(2, "not the address of a webhook")
    client.run(*launch, env={"HOOK": f"http://{lab.address}:8099/hush-hush"}).check(3)

    path, body = server.wait_for("}}").stdout.splitlines()[1].split(" ", 1)
    assert (path, json.loads(body)["run"]["exit_code"]) == ("/hush-hush", 3)
    assert not host.files_holding("hush-hush")
