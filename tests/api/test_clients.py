"""Two clients in one process."""

PROGRAM = """
    from offsite.channel.client import Client
    from offsite.channel.reporter import Reporter
    from offsite.operations.launching.launch import Launch, LaunchOptions
    from offsite.operations.planning.resolved_job import new_request
    from offsite.operations.runs.follow import wait
    from offsite.operations.runs.workspace import Workspace

    def plan(workspace, host):
        request = new_request(workspace, None, {"command": "true", "on": host, "root": "~/new"}, [])
        return Launch(workspace, request, LaunchOptions(dry_run=workspace.client.options.dry_run), Reporter()).plan()

    dry, real = Workspace(Client()), Workspace(Client())
    dry.client.options.dry_run = True
    planned, launch = plan(dry, "gpu-2"), plan(real, "gpu-1")
    print(planned.preview()["host"])
    (run,) = launch.start()
    assert [status["id"] for status in real.index.all_statuses()] == [run.status["id"]]

    channel = run.channel
    assert dry.channel(run.endpoint) is not channel
    assert dry.client.shared(dict) is not real.client.shared(dict)
    held = dry.client.lock("name", "a")
    assert held is not real.client.lock("name", "a")
    dry.client.close()
    assert channel.is_usable
    print(wait([run], Reporter())[0].status["state"])
"""


def test_two_clients_share_nothing(client, pool):
    assert client.python(PROGRAM).check().stdout == "gpu-2\nsucceeded\n"
    assert pool[0].path("~/new/agent").is_dir()
    assert not pool[1].path("~/new").exists()
