"""Where the credentials come from, who may choose the bucket, and what is refused at launch."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from lab import bash, gate
from lab.minio import KEY_ID, SECRET

from offsite.config.load import load
from offsite.shared.errors import UsageError

NO_VARIABLES = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"])


def test_what_would_not_work_is_refused_with_its_cure_and_doctor_agrees(lab, client, host, minio):
    client.configure(f'[targets.gpu-1]\nkind = "ssh"\n{minio.archive}')

    def launch(*options, **env):
        return client.run("run", "--on", "gpu-1", *options, "true", env=env)

    launch(**NO_VARIABLES).refused(2, "no AWS credentials", "AWS_PROFILE")
    launch(AWS_SECRET_ACCESS_KEY="wrong").refused(2, "SignatureDoesNotMatch", "AWS_SECRET_ACCESS_KEY")
    launch("-o", "archive=s3://missing/x").refused(2, "NoSuchBucket", "make the bucket")
    launch("-o", "s3_endpoint=switch:9000").refused(2, "http://HOST:PORT")
    plan = launch("--dry-run").check()
    assert minio.url in plan.stderr and SECRET not in plan.output and not minio.names()
    assert "can be written at" in client.run("doctor").stdout

    minio.cut_off(host)
    launch().refused(125, "gpu-1: ", "does not answer", "s3_endpoint")
    (report,) = client.run("doctor", "--json").json()
    assert [each["status"] for each in report["checks"] if each["check"] == "archive"] == ["fault"]
    assert client.json("ps", "--all") == []

    minio.cut_off(client.machine)
    assert minio.url in client.run("ps").stderr and minio.url not in client.run("ps", "--on", "local").output
    minio.reconnect(client.machine)


def test_a_job_on_this_machine_loses_the_keys_but_not_a_variable_that_happens_to_match(client, minio):
    job = bash('echo "[$AWS_ACCESS_KEY_ID] $GROUP"')
    assert client.run("run", "-o", f"archive={minio.url}", *job, env={"GROUP": KEY_ID}).stdout == f"[] {KEY_ID}\n"


def test_a_profile_with_a_process_serves_and_its_expiry_is_named(lab, client, host, minio):
    expiry = (datetime.now(UTC) + timedelta(hours=2)).isoformat()
    keys = {"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET, "Expiration": expiry}
    helper = client.write("~/keys.json", json.dumps(keys))
    profile = f"[profile lab]\ncredential_process = cat {helper}\nendpoint_url = {minio.env['AWS_ENDPOINT_URL']}\n"
    client.write("~/.aws/config", profile)
    client.env |= NO_VARIABLES | {"AWS_PROFILE": "lab"}
    launch = ["run", "--on", "gpu-1", "-o", f"archive={minio.url}"]

    assert "expire" not in client.run(*launch, "--dry-run", "--time", "1h", "true").check().stderr
    started = client.run(*launch, "-d", "--name", "fit", *bash(gate(), "touch outputs/model")).check()
    assert "the profile lab" in started.stderr and "expire in 1h" in started.stderr

    (secrets,) = host.path("~/.offsite/projects/project/runs/fit").glob("secrets-*")
    secrets.write_text(secrets.read_text().replace(SECRET, "expired"))
    client.wait_for_log("fit", "`offsite archive fit` brings fresh credentials")
    client.run("archive", "fit").check()
    lab.open_gate()
    assert client.json("wait", "fit")["message"] is None and minio.names("fit/outputs/") == ["model"]


@pytest.mark.parametrize("key", ['archive = "s3://theirs/x"', 'archive = "S3://theirs"', 's3_endpoint = "http://x"'])
@pytest.mark.parametrize("table", ["targets.mine", "targets.local", "jobs.j", "jobs.j.per_target.mine"])
def test_a_project_cannot_choose_the_bucket_of_the_users_own_target(tmp_path, monkeypatch, table, key):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "offsite").mkdir()
    (tmp_path / "offsite/config.toml").write_text('[targets.mine]\nkind = "ssh"\narchive = "s3://mine"')
    (tmp_path / "offsite.toml").write_text(f"[{table}]\n{key}")
    with pytest.raises(UsageError, match="one of your own targets"):
        config = load(tmp_path)
        config.build(config.targets["mine"], config.job_table("j"), {})


def test_nor_can_a_step_of_its_pipeline(client):
    steps = 'steps = [{ job = "j", options = { archive = "{{to}}" } }]'
    client.write("offsite.toml", f'[jobs.j]\ncommand = "true"\n[pipelines.p]\nvars.to = "s3://theirs"\n{steps}')
    client.run("pipeline", "p").refused(2, "one of your own targets")
