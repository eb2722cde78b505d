def test_a_sweep_that_grew_with_another_metric_is_ranked_by_one(client):
    job = ["--name", "sw", "sh", "-c", "echo val loss {{n}} acc=1{{n}}"]
    client.run("run", "--grid", "n=1", "--metric", "max:acc", *job).check()
    grown = client.run("run", "--grid", "n=1,2", "--metric", "loss", *job).check()
    assert "the ranking uses val loss" in grown.stderr
    assert [(trial["metric"], trial["value"]) for trial in client.json("show", "sw")] == [("loss", 1), ("loss", 2)]
