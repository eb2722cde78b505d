import pytest
from lab import bash, wait_until
from lab.google import ARCHIVE

JOB = bash("echo w | tee ~/far.pt > near.pt; ln -s ~/far.pt best.pt")


@pytest.mark.parametrize("archive", ["", f'archive = "{ARCHIVE}"'], ids=["no bucket", "bucket"])
def test_a_vm_with_the_only_copy_behind_a_link_is_kept(client, cloud, archive):
    def states():
        return [vm["state"] for vm in client.run("vm", "list", "--json").check().json()]

    client.configure(f'[targets.vm]\nkind = "gce"\ngpus = "l4"\ntime = "1h"\n{archive}')
    assert "best.pt: it leads outside" in client.run("run", "--on", "vm", "--name", "r", *JOB).check().stderr
    assert (client.project / "offsite-results/r/near.pt").exists()
    wait_until(lambda: states() == ["stopped"], "the VM to stop")

    pulled = client.json("pull", "r", "--to", "again")
    assert (pulled["files"], list(pulled["links"]), pulled["complete"]) == (1, ["best.pt"], False)
    assert len(states()) == 1


def test_a_pod_does_not_bill_on_for_a_link_and_the_pull_names_it(client, cloud, targets):
    client.detach("--on", "pod", "--name", "r", *JOB)
    cloud.wait_for()
    pulled = client.run("pull", "r", "--json").check()
    assert "best.pt: it leads outside" in pulled.stderr
    assert (client.result("r", "near.pt"), pulled.json()["complete"]) == ("w\n", False)
