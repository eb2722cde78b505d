"""The Python API as it is used from a notebook."""


def test_numbers_and_paths_are_words_and_anything_else_is_refused(client):
    client.write("go.sh", "#!/bin/sh\necho went\n", mode=0o755)
    program = """
        import fractions, pathlib, offsite
        run = offsite.run(["echo", 0.01, 3, 1e-5, pathlib.Path("a/b c"), b"raw", fractions.Fraction(1, 2)]).wait()
        print(run.logs(), run.resume("--epochs", 7).wait().logs(), sep="", end="")
        print(offsite.run(pathlib.Path("go.sh").absolute()).wait().logs(), end="")
        for command in (["echo", None], ["echo", ["a"]], {"echo"}, print):
            try:
                offsite.run(command)
            except offsite.UsageError as error:
                print(error.code)
    """
    words = "0.01 3 1e-05 a/b c raw 1/2"
    assert client.python(program).check().stdout == f"{words}\n{words} --epochs 7\nwent\n" + "bad_command\n" * 4


def test_completion_offers_the_public_names_and_a_run_shows_its_state(client):
    program = """
        import offsite
        for _ in range(2):
            assert [name for name in dir(offsite) if not name.startswith("_")] == offsite.__all__
            run = offsite.run("exit 3", name="x")
            run.wait()
        print(run, offsite.run("true", name="y").wait())
    """
    assert (
        client.python(program).check().stdout == "<Run x on local: failed, exit code 3> <Run y on local: succeeded>\n"
    )


def test_a_sweep_returns_its_first_trial_and_says_how_to_reach_all(client):
    program = """
        import offsite
        print(offsite.run("echo {{a}}{{b}}", name="sw", grid={"a": ("x", "y"), "b": range(2)}).name)
        print(*(trial.wait().logs().strip() for trial in offsite.runs("sw")))
        try:
            offsite.get("sw")
        except offsite.UsageError as error:
            print(error.code, error.hint)
    """
    result = client.python(program).check()

    first, logs, refusal = result.stdout.splitlines()
    assert (first, logs) == ("sw/00", "x0 x1 y0 y1")
    assert (
        refusal.startswith("ambiguous") and "offsite.get_sweep('sw')" in refusal and "offsite.get('sw/00')" in refusal
    )
    assert "<string>:3: UserWarning" in result.stderr
    assert (
        "4 trials" in result.stderr and "offsite.sweep" in result.stderr and "offsite.get_sweep('sw')" in result.stderr
    )


def test_a_notice_of_the_launch_is_a_warning(lab, slurm):
    result = lab.client(machine=slurm.login).python("import offsite; offsite.run('true').wait()").check()
    assert "UserWarning" in result.stderr and "login node" in result.stderr


def test_a_run_whose_records_cannot_be_read_has_text_for_an_id_and_is_not_carried_on(client):
    program = """
        import offsite, pathlib
        from offsite.operations.launching.follow_launch import is_interrupted
        offsite.run("true", name="x").wait()
        for record in pathlib.Path.home().glob(".offsite/projects/*/runs/x/**/*.json"):
            record.write_text("{")
        (run,) = offsite.runs()
        print(run._run.status["_unreadable"], type(run.id), type(run.host), is_interrupted(run._run))
    """
    assert client.python(program).check().stdout == "True <class 'str'> <class 'str'> False\n"
