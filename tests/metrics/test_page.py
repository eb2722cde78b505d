"""The page that `compare --html` writes, in a real browser."""

import inspect
from pathlib import Path

from lab import bash, need_commands, wait_until

EVIL = "</script><img src=x onerror=\"document.title='owned'\">&amp;"


def look(browser, evil):
    """Runs on the client's machine, from its source text."""
    import json

    def every(selector):
        return browser.find_elements("css selector", selector)

    def column(selector):
        return [cell.get_attribute("textContent") for cell in every(selector)]

    def curves():
        return [curve.get_attribute("data-row") for curve in every("figure:first-child .curve")]

    assert column("tbody th") == ["s/00", "s/01", "s/02", "odd"] and curves() == ["0", "1", "2", "3"]
    assert evil in column("tbody td") and column("h2") == ["loss", evil] and column(".metric") == ["loss", evil]
    assert any(evil in notice for notice in column(".notice")) and not every("img") and browser.title == "s, odd"
    assert len(every("figure:first-child .gap")) == 1

    last = every("th.figure button")[0]
    last.click()
    assert column("tbody th") == ["odd", "s/02", "s/00", "s/01"]
    last.click()
    assert column("tbody th") == ["s/00", "s/02", "odd", "s/01"] and "NaN" in column("tbody tr:last-child td")

    every("tbody input")[1].click()
    assert curves() == ["0", "1", "3"]
    every("figure input")[0].click()
    assert curves() == ["0", "1", "3"]
    every("#all")[0].click()
    assert len(curves()) == 4
    every("#all")[0].click()
    assert curves() == []

    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    own = [each["request"]["url"] for each in asked if each["documentURL"] == browser.current_url]
    assert own == [browser.current_url]


def test_the_page_sorts_toggles_fetches_nothing_and_keeps_text_as_text(client):
    need_commands("chromium chromium-driver", "chromium", "chromedriver")
    job = bash("echo step 1 loss=20", "echo step 2 loss={{x}}")
    client.run("run", "--name", "s", "--grid", "x=10,nan,9", *job).check()
    client.run("run", "--name", "odd", "--env", f"WORD={EVIL}", *bash('echo step 1 loss=-1e-5 "$WORD"=2')).check()

    written = client.run("compare", "s", "odd", "--metric", "loss", "--metric", EVIL, "--html", "page.html").check()

    assert written.stdout == ""
    source = Path(__file__).with_name("browser.py").read_text() + inspect.getsource(look)
    client.python(f"{source}with open_page('page.html') as browser: look(browser, {EVIL!r})").check()
    wait_until(lambda: not [each for each in client.machine.processes() if "chrom" in each.name], "Chromium to end")
