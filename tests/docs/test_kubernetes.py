"""Follows docs/targets/kubernetes.md on a real cluster."""

from docs.test_tutorial import follow
from lab import REPO


def test_the_page_prints_what_it_shows(client, kube):
    follow(REPO / "docs/targets/kubernetes.md", client, client.project, lambda output: output)
    assert len(kube.jobs("offsite/role=job")) == 2
