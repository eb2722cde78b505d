"""wait(until=...) in Python."""

from lab import BOARD, gate


def test_it_returns_at_the_value_and_raises_at_a_timeout_or_an_end_without_it(client):
    client.write("train.sh", f"echo loss=0.9\n{gate('one')}\necho loss=0.4\n{gate('two')}\n")
    result = client.python(f"""
        import offsite

        def code_of(**arguments):
            try:
                run.wait(**arguments)
            except offsite.OffsiteError as error:
                return error.code

        run = offsite.run("bash train.sh")
        print(code_of(timeout=0.1, until="loss<0.5"))
        open("{BOARD}/one", "w").close()
        print(run.wait(until="loss<0.5").state)
        open("{BOARD}/two", "w").close()
        print(code_of(until="loss<0.1"), run.state)
        print(offsite.sweep("echo loss={{{{x}}}}", grid={{"x": [3, 1]}}).wait(until="loss<2").wait().state)
    """)
    assert result.check().stdout.splitlines() == ["timeout", "running", "not_reached succeeded", "succeeded"]
