"""A pipeline, from Python."""

from api.programs import run_program

PIPELINE = """
[jobs.make]
command = "echo made > outputs/n"

[pipelines.all]
steps = [{ job = "make" }, { name = "check", local = "cat {{make}}/outputs/n; exit {{status}}" }]
"""


def test_a_failed_step_raises_and_the_same_call_continues_there(client):
    client.write("offsite.toml", PIPELINE)
    printed = run_program(
        client,
        """
        assert refusal(offsite.pipeline, "all", vars={"status": 3}) == "step_failed"
        assert offsite.pipeline("all", vars={"status": 0}) == {} and len(offsite.runs()) == 1
        queued = offsite.pipeline("all", skip="check", detach=True)
        assert list(queued) == ["make"] and offsite.get(queued["make"]).wait().state == "succeeded"
        """,
    )
    assert printed.stdout.splitlines()[:2] == ["made", "made"]
    assert "Step check failed with exit status 3." in printed.stderr
