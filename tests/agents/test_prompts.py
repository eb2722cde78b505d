"""Nothing asks a question unless stdin is a terminal, even where the process could still reach one."""

import pytest
from lab.client import OFFSITE

# As an agent that was itself started in a terminal runs its commands.
WAYS = ("<&-", "< <(sleep 600)")


@pytest.mark.parametrize("obstacle", ["password", "key+code", "host key", "jump host"])
def test_a_login_that_needs_a_person_is_an_error(lab, client, obstacle):
    jump = lab.add_host("jump", login="password") if obstacle == "jump host" else None
    lab.add_host("box", behind=jump, login=obstacle if obstacle in ("password", "key+code") else "key")
    if obstacle == "host key":
        (client.home / ".ssh/known_hosts").write_text("")
    dialog = client.write("~/dialog", '#!/bin/sh\ntouch "$HOME/asked"\nexit 1\n', mode=0o755)
    desktop = {"DISPLAY": ":0", "SSH_ASKPASS": dialog}
    for way in WAYS:
        script = f"{OFFSITE} run --json --on box true {way} >out 2>err; status=$?; [ -z $! ] || kill $!; exit $status"
        assert client.sh(script, terminal=True, env=desktop).check(125).stdout == ""
        code = {"host key": "host_key_unknown", "jump host": "unreachable"}.get(obstacle, "login_needed")
        assert f'"code": "{code}"' in (client.project / "out").read_text()
    assert not (client.home / "asked").exists()


def test_no_pager_and_no_screen_without_a_keyboard(client):
    shown = client.sh(f"{OFFSITE} help glossary <&-", terminal=True, env={"PAGER": "tee paged"}).check().stdout
    assert "attempt" in shown and not (client.project / "paged").exists()
    client.sh(f"{OFFSITE} top <&-").refused(2, "needs a terminal")
