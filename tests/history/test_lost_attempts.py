from lab import bash, gate


def test_a_lost_attempts_log_is_blanked_for_a_shell_that_lacks_the_secret(client, host):
    job = bash('echo "key $TOKEN"; echo ready', gate())
    client.detach("--on", host.name, "--name", "r", "--secret", "TOKEN", *job, env={"TOKEN": "hunter2-hunter2"})
    client.wait_for_log("r", "ready")
    host.reboot()
    client.wait_for_state("r", "lost")
    client.run("pull", "r").check()
    log = client.result("r", ".offsite/attempt-1.log")
    assert log.startswith("key *") and "hunter2" not in log
