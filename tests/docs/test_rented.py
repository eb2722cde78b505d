"""Follows docs/targets/rented.md as its reader does, on a real container."""

from docs.test_tutorial import follow
from lab import REPO
from lab.rented import rent


def test_a_first_run_on_a_pod_prints_what_the_page_shows(lab, client):
    rent(lab)
    follow(REPO / "docs/targets/rented.md", client, client.project)
    assert client.result("first", "outputs/model.txt") == "weights"
