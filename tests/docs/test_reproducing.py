"""Follows docs/how-to/reproducing.md as its reader does, on a real SSH host."""

import re

from docs.test_tutorial import follow, steady
from lab import REPO


def without_hashes(output):
    return re.sub(r"(?<=[ +])[0-9a-f]{8}\b", "HASH", steady(output))


def test_a_number_leads_to_its_diff_and_to_a_rerun_that_repeats_it(client, host):
    follow(REPO / "docs/how-to/reproducing.md", client, client.project, without_hashes)
