"""Runs the sweep of docs/how-to/comparing.md, prints what that page quotes, and takes its two pictures."""

import io
import shutil

from lab import PYTHON, REPO, Lab
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

TRAINER = """
    import argparse

    from sklearn.datasets import load_digits
    from sklearn.metrics import log_loss
    from sklearn.neural_network import MLPClassifier

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--seed", type=int)
    given = parser.parse_args()
    images, labels = load_digits(return_X_y=True)
    train, held_out = (images[:1300] / 16, labels[:1300]), (images[1300:] / 16, labels[1300:])
    model = MLPClassifier(32, learning_rate_init=given.lr, random_state=given.seed)
    for epoch in range(1, 41):
        model.partial_fit(*train, classes=range(10))
        val_loss = log_loss(held_out[1], model.predict_proba(held_out[0]))
        print(f"epoch {epoch} val_loss={val_loss:.4f} accuracy={model.score(*held_out):.4f}")
"""
SWEEP = "run --on gpu-1 --name lr --grid lr=0.001,0.003,0.03 --grid seed=1,2"
BOTH = "--metric val_loss --metric max:accuracy"
QUOTED = [
    f"compare lr {BOTH}",
    "compare lr --metric val_loss --mean-over seed",
    "compare lr/00 lr/02",
    "compare lr/00 lr/02 --metric val_loss --csv",
    "compare lr/00 lr/02 --metric val_loss --json",
    "plot lr",
    f"compare lr {BOTH} --html lr.html",
]
PLOT = "plot lr/00 lr/01 lr/03 --metric val_loss"
# Most fonts lack the dots that curves are drawn with, and then the columns must be kept in line by force.
TERMINAL = """<meta charset="utf-8"><body style="margin: 0; background: #16191f; color: #d8dee9">
<pre style="margin: 0; padding: 18px; width: fit-content; font: 15px/17px 'DejaVu Sans Mono'">{code}</pre>"""
DOT = '<i style="display: inline-block; width: 1ch; font-style: normal">{}</i>'
SHOOT = """
for name, selector in (("plot", "pre"), ("lr", "html")):
    with open_page(name + ".html", 1150, 950) as browser:
        browser.find_element("css selector", selector).screenshot(name + ".png")
"""


def as_page(output):
    console = Console(record=True, width=200, file=io.StringIO())
    console.print(Text.from_ansi(output.replace("\r\n", "\n")))
    page = console.export_html(theme=MONOKAI, code_format=TERMINAL, inline_styles=True)
    return "".join(DOT.format(each) if "\u2800" <= each <= "\u28ff" else each for each in page)


with Lab() as lab:
    lab.add_host("gpu-1", gpus=2)
    client = lab.client()
    client.write("train.py", TRAINER)
    client.run(*SWEEP.split(), PYTHON, "train.py", "{{flags}}", timeout=300).check()
    for words in QUOTED:
        result = client.run(*words.split()).check()
        print(f"$ offsite {words}\n{result.stdout}{result.stderr}")
    drawn = client.spawn(*PLOT.split(), terminal=True, env={"COLUMNS": "96", "LINES": "30"}).wait().check()
    client.write("plot.html", as_page(f"$ offsite {PLOT}\n{drawn.stdout}").encode())
    client.python((REPO / "tests/metrics/browser.py").read_text() + SHOOT).check()
    shutil.copy(client.project / "plot.png", REPO / "docs/plot.png")
    shutil.copy(client.project / "lr.png", REPO / "docs/compare.png")
