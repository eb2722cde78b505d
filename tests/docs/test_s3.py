"""Follows docs/targets/s3.md as its reader does, on real SSH hosts and a real MinIO."""

from docs.test_tutorial import follow
from lab import REPO


def test_a_run_outlives_its_host(lab, client, minio, minio_server, tmp_path):
    first, _ = (lab.add_host(name, gpus=1) for name in ("gpu-1", "gpu-2"))
    lab.add_name("minio")
    minio_server.call("create_bucket", Bucket="results")
    before, after = (REPO / "docs/targets/s3.md").read_text().split("## When the host is gone")
    for half, then in ((before, first.destroy), (after, lambda: None)):
        (tmp_path / "half.md").write_text(half)
        follow(tmp_path / "half.md", client, client.project)
        then()
        client.drop_connections()
