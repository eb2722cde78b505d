"""Sweeps whose trials share GPUs and prune one another, with one fault somewhere in each sweep's life."""

from .user import Chaos
from .witness import WITNESS

LOSSES = ["1", "2", "3", "4", "5", "nan"]
TRIAL = f"""{WITNESS}
for report in $(seq 12); do echo "step $report loss=$2"; pause 0.1; done
note done
"""


class SweepChaos(Chaos):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.client.write("job.sh", TRIAL)
        self.sweeps = {}  # the words that launch each

    def step(self):
        """However the sweep is cut short, the user can finish it, and its best trial is never pruned."""
        name = f"s{len(self.sweeps)}"
        options = ["--on", self.targets[0], "--name", name, "--secret", "TOKEN", "-o", "grace=1s", "--gpus", "0.5"]
        options += ["--grid", "loss=" + ",".join(self.random.sample(LOSSES, len(LOSSES)))]
        options += ["--metric", "loss", "--early-stop", "-o", "early_stop_after=2"]
        self.sweeps[name] = ["run", *options, "bash", "job.sh", "{{id}}", "{{loss}}"]
        self._keep_hold()
        self.act_with_fault("sweep", name)
        self._keep_hold()
        if len(self._trials(name)) < len(LOSSES):
            self.act("sweep", name)
        elif not all(map(_is_done, self._trials(name))):
            self.act("resume", name)
        trials = self._trials(name)
        assert sorted(run["settings"]["loss"] for run in trials) == LOSSES, self.story()
        assert all(map(_is_done, trials)), self.story()
        assert [run["state"] for run in trials if run["settings"]["loss"] == "1"] == ["succeeded"], self.story()

    def wind_up(self):
        assert any(run["reason"] == "pruned" for run in self.runs.values()), self.story()
        for name in self.sweeps:
            self.laptop.run("pull", name, "--to", f"../final-{name}").check()
        for name, run in self.runs.items():
            self._check_results(run, self.client.home / f"final-{name}")
        self._check_nothing_is_left()

    def _keep_hold(self):
        if "dev" in self.targets and not self._has_hold():
            self.act("hold", "dev")

    def _trials(self, name):
        return [run for each, run in self.runs.items() if each.startswith(name + "/")]

    def _words(self, action, name):
        return {"sweep": self.sweeps.get(name), "resume": ["resume", name]}.get(action) or super()._words(action, name)

    def _is_settled(self):
        return super()._is_settled() and all(run["ended"] for run in self.runs.values())


def _is_done(run):
    return run["state"] == "succeeded" or run["reason"] == "pruned"
