"""Stands in for building a dataset: lmdb (one large file) or zarr (many small ones), DESTINATION, FOLDER..."""

import sys
from pathlib import Path

kind, destination, *folders = sys.argv[1:]
episodes = [line for folder in folders for line in Path(folder, "episodes.txt").read_text().splitlines(keepends=True)]
files = (
    {"data.mdb": "".join(episodes)} if kind == "lmdb" else {str(number): line for number, line in enumerate(episodes)}
)
Path(destination).mkdir(parents=True, exist_ok=True)
for name, text in files.items():
    Path(destination, name).write_text(text)
