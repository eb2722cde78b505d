"""Lists what of a run goes into its backup. shared/stores/backups.py describes the result."""

import os
from typing import Dict, List

from offsite.agent.results.listing import list_results
from offsite.shared import files
from offsite.shared.records import run_folder
from offsite.shared.stores.backups import CODE, RECORDS, RESULTS, MachineRecord, Manifest, RunBackup
from offsite.shared.tree import layout, snapshots
from offsite.shared.tree.entries import FILES, Tree, entry_of, scan
from offsite.shared.tree.source import Source

# Secrets never leave the machine, and a copy has neither code among its results nor the same paths.
LEFT_OUT = ("secrets-", layout.RECORD, "summary.json", "reserve", ".")


def all_runs(root: str) -> List[run_folder.RunFolder]:
    """Of every project, and the further ranks too."""
    projects = files.list_folder(os.path.join(root, "projects"))
    parents = [
        folder(root, project) for project in projects for folder in (run_folder.runs_folder, run_folder.ranks_folder)
    ]
    return [run for parent in parents for run in run_folder.folders_in(parent) if run.numbers()]


def pack(run: run_folder.RunFolder, machine: MachineRecord, with_results: bool = True) -> RunBackup:
    # Read first: if these records show an end, the files below are final.
    attempt = run.latest()
    ended, spec = attempt.end() is not None, attempt.spec
    texts: Dict[str, str] = {}
    locations: Dict[str, str] = {}
    problems: Dict[str, str] = {}
    for path, entry in scan(run.path, problems):
        is_left_out = path.endswith(".tmp") or any(step.startswith(LEFT_OUT) for step in path.split("/"))
        if entry.kind not in FILES or is_left_out:
            continue
        if path.endswith(".json"):
            with open(os.path.join(run.path, path), encoding="utf-8", errors="replace") as record:
                texts[path] = record.read()
        else:
            locations[RECORDS + path] = os.path.join(run.path, path)
    if with_results and spec["snapshot"]:
        for path in snapshots.files_of(spec["store"], spec["snapshot"]):
            locations[CODE + path] = os.path.join(spec["store"], path)
    entries: Tree = {}
    for path, location in locations.items():
        found = entry_of(location, os.stat(location))
        if found:
            entries[path] = found
    if with_results:
        results = list_results(spec, run.path, resumable=True)
        problems.update(results.problems)
        for path, entry in results.entries.items():
            entries[RESULTS + path], locations[RESULTS + path] = entry, results.locate(path)
    manifest = Manifest(
        format=run_folder.FORMAT,
        id=spec["id"],
        name=spec["name"] if spec["rank"] else run.name,  # it may have been set aside
        project=spec["project"],
        rank=spec["rank"],
        machine=machine,
        attempt=attempt.number,
        ended=ended,
        complete=False,
        records=texts,
    )
    return RunBackup(manifest, Source(entries, locations.__getitem__, problems))
