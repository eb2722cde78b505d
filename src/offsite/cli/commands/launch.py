"""`run`, `resume` and `rerun`."""

from typing import TYPE_CHECKING, Any

import click

from offsite.channel.reporter import Reporter
from offsite.cli import summary
from offsite.cli.common import Function, client, command, completer, json_option, run_argument, seconds, workspace
from offsite.cli.console import Console, error_value, print_fields, print_json, say, warn
from offsite.cli.options import flags_from, job_options
from offsite.shared.errors import OffsiteError, UsageError

if TYPE_CHECKING:
    from offsite.operations.launching.bayes_launch import BayesLaunch
    from offsite.operations.launching.launch import Launch
    from offsite.operations.runs.find import LocatedRun


class JobOrCommand(click.Command):
    """Options end at a command's first word, while those of a named job go on until `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = False
        if not ctx.resilient_parsing:
            words = self.make_parser(ctx).parse_args(list(args))[0].get("words")
            words = words if isinstance(words, tuple | list) else ()
            is_escaped = args[: len(args) - len(words)][-1:] == ["--"]
            if words and not is_escaped and words[0] in workspace().config.job_names:
                ctx.allow_interspersed_args = ctx.meta["names_job"] = True
        return super().parse_args(ctx, args)


def launch_options(function: Function) -> Function:
    detach = click.option("-d", "--detach", is_flag=True, help="Return once it has started or is queued.")
    confirm_help = "Like -d, but first wait this long for an early failure or the W&B run name."
    confirm = click.option("--confirm", metavar="DURATION", callback=seconds, help=confirm_help)
    no_queue = click.option("--no-queue", is_flag=True, help="Fail if it cannot start now.")
    dry_run = click.option("--dry-run", is_flag=True, help="Print the plan, and change nothing.")
    return detach(confirm(no_queue(dry_run(json_option(function)))))


@command("run", cls=JobOrCommand)
@click.argument("words", nargs=-1, metavar="COMMAND... | JOB [-- ARGS]", shell_complete=completer("jobs"))
@job_options()
@click.option("--fresh", is_flag=True, help="With an ended name: set its folder aside and start anew.")
@click.option("--replace", is_flag=True, help="With a live name: stop that run first.")
@launch_options
@click.pass_context
def run(ctx: click.Context, /, words: tuple[str, ...], fresh: bool, replace: bool, **options: Any) -> int:
    """Run a command, or a job named in offsite.toml. Streams its log, brings its results home and exits as it did.

    After the command's first word, every word is the command's. Ctrl-C stops a local run, and detaches from any other.
    """
    from offsite.operations.launching.launch import Launch, LaunchOptions
    from offsite.operations.planning.resolved_job import is_bayes, new_request

    flow = LaunchFlow(options)
    flags = flags_from(options)
    if ctx.meta.get("names_job"):
        request = new_request(workspace(), words[0], flags, list(words[1:]))
    else:
        if any(word == "--on" or word.startswith("--on=") for word in words[1:]):
            say("warning: --on comes after the command's first word, so it goes to the command and not to offsite.")
        request = new_request(workspace(), None, {**flags, "command": list(words)} if words else flags, [])
    settings = LaunchOptions(fresh, replace, flow.may_queue, flow.dry_run)
    if is_bayes(request.sweep, workspace().project):
        from offsite.operations.launching.bayes_launch import BayesLaunch

        return flow.execute_bayes(BayesLaunch(workspace(), request, settings, flow.console))
    return flow.execute(Launch(workspace(), request, settings, flow.console).plan())


class ArgumentsAfterDashes(click.Command):
    """A stray word must not slip into a run's command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        escaped = len(args) - args.index("--") - 1 if "--" in args else 0
        rest = super().parse_args(ctx, args)
        if not ctx.resilient_parsing and len(ctx.params["arguments"]) > escaped:
            hint = "Put more arguments after --. For a new command, use `offsite run --name RUN COMMAND`."
            ctx.fail(f"Unexpected word {ctx.params['arguments'][0]!r}. {hint}")
        return rest


@command("resume", cls=ArgumentsAfterDashes)
@run_argument(required=True)
@click.argument("arguments", nargs=-1, metavar="[-- ARGS]")
@click.option("--sync", is_flag=True, help="Send today's code in place of the run's own.")
@job_options(new_run=False)
@launch_options
def resume(name: str, arguments: tuple[str, ...], sync: bool, **options: Any) -> int:
    """Start the next attempt of an ended run, and follow it as `run` does. With --on, move it there first.

    For a sweep, only the trials that did not succeed run again. A pruned trial is resumed by its own name.
    """
    from offsite.operations.launching.launch import LaunchOptions
    from offsite.operations.launching.resume import plan_resume, resume_notices
    from offsite.operations.runs.find import select

    flow = LaunchFlow(options)
    settings = LaunchOptions(queue=flow.may_queue, dry_run=flow.dry_run)
    runs = select(workspace(), name, exact=True)
    launch = plan_resume(runs, flags_from(options), list(arguments), sync, settings, flow.console)
    for notice in resume_notices(launch, runs):  # before anything is queued
        warn(notice)
    return flow.execute(launch)


@command("rerun", cls=ArgumentsAfterDashes)
@run_argument(required=True)
@click.argument("arguments", nargs=-1, metavar="[-- ARGS]")
@click.option("--name", "new_name", metavar="NAME", help="The new run's name. Default: generated.")
@job_options(new_run=False)
@click.option("--fresh", is_flag=True, help="With an ended --name: set that run's folder aside.")
@launch_options
def rerun(name: str, arguments: tuple[str, ...], new_name: str | None, fresh: bool, **options: Any) -> int:
    """Start a new run with the code, options, data and inputs of RUN, whatever your files now hold.

    It starts from the beginning, and leaves RUN as it is. For a sweep, every trial is repeated.
    """
    from offsite.operations.launching.launch import LaunchOptions
    from offsite.operations.launching.rerun import plan_rerun
    from offsite.operations.runs.find import select

    flow = LaunchFlow(options)
    settings = LaunchOptions(fresh, queue=flow.may_queue, dry_run=flow.dry_run)
    runs, flags = select(workspace(), name, exact=True), flags_from({**options, "name": new_name})
    return flow.execute(plan_rerun(runs, summary.is_sweep(runs, name), flags, list(arguments), settings, flow.console))


class LaunchFlow:
    """Takes the `launch_options` out of a command's options, and acts on them."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.confirm: float | None = options.pop("confirm")
        self.detach: bool = options.pop("detach") or self.confirm is not None
        self.may_queue: bool = not options.pop("no_queue")
        self.dry_run: bool = options.pop("dry_run")
        self.as_json: bool = options.pop("as_json")
        self.console = Console(stdout_is_taken=self.as_json or self.detach)
        client().options.dry_run = self.dry_run

    def execute(self, launch: "Launch") -> int:
        if self.dry_run:
            summary.print_plan(launch, self.as_json)
            return 0
        try:
            launch.start()
            summary.print_launched(launch)
            status = self._confirm(launch) if self.detach else self._follow(launch)
        except KeyboardInterrupt:
            return self._interrupted(launch)
        if self.as_json:
            print_json(summary.as_value(launch.runs, launch.name), summary.failures_first)
        elif self.detach:
            click.echo(launch.name)
        return status

    def execute_bayes(self, launch: "BayesLaunch") -> int:
        if self.detach:
            fact = "`method: bayes` chooses trials while this command follows them, so it cannot be detached."
            raise UsageError(fact, "", "Leave out -d and --confirm, or use `method: random`.", "needs_client")
        launch.plan()
        if self.dry_run and launch.planned:
            return self.execute(launch)
        if self.dry_run:
            if self.as_json:
                print_json({"name": launch.name, "trials": []})
            say("No trial would start now.")
            return 0
        try:
            launch.start()
            if launch.planned:
                summary.print_launched(launch)
            status = self._finish(launch, launch.follow())
        except KeyboardInterrupt:
            self._interrupted(launch, is_growing=True)
            say(f"No more trials are added. To carry on, run the same command with --name {launch.name}.")
            return 130
        if self.as_json:
            print_json(summary.as_value(launch.runs, launch.name), summary.failures_first)
        if launch.failure:
            raise launch.failure
        return status

    def _confirm(self, launch: "Launch") -> int:
        from offsite.operations.runs.follow import OutputFollower, exit_status, wait
        from offsite.shared.records.endings import WENT_WELL, outcome_of

        def has_name(run: "LocatedRun") -> bool:
            return bool(run.status["wandb_run_name"] and run.status["state"] == "running")

        if self.confirm and len(launch.runs) == 1:
            launch.runs[0] = OutputFollower(launch.runs[0], Reporter()).follow(seconds=self.confirm, until=has_name)
        elif self.confirm:
            launch.runs = wait(launch.runs, Reporter(), self.confirm)
        # Without --confirm, how quickly a started command fails must not decide the exit status.
        ended = [run for run in launch.runs if run.status["ended"] and (self.confirm or not run.status["started_at"])]
        failed = [run for run in ended if outcome_of(run.status) not in WENT_WELL]
        if failed:
            summary.print_ends(failed, with_tail=True)
        return exit_status(failed)

    def _follow(self, launch: "Launch") -> int:
        from offsite.operations.launching.follow_launch import follow_launch

        self.console.has_one_run = len(launch.runs) == 1
        return self._finish(launch, follow_launch(launch, self.console))

    def _finish(self, launch: "Launch", runs: list["LocatedRun"]) -> int:
        from offsite.operations.launching.follow_launch import bring_home
        from offsite.operations.runs.follow import exit_status

        sweep = runs
        summary.print_ends(runs)
        if summary.is_sweep(runs, launch.name):
            from offsite.cli.ranking import print_ranking
            from offsite.operations.runs.refreshing import with_earlier_trials

            sweep = with_earlier_trials(runs)
            if not self.as_json:
                print_ranking(sweep, False, False)
        bring_home(runs, self.console, launch.resolved.job.pull and not launch.resolved.job.in_place)
        return exit_status(runs, sweep)

    def _interrupted(self, launch: "Launch", is_growing: bool = False) -> int:
        from offsite.operations.runs.control import stop
        from offsite.operations.runs.find import runs_named

        client().close()
        name = launch.name
        is_local = launch.resolved.target.kind == "local" and not self.detach
        if is_local and (is_growing or not launch.runs):  # a launch may have got through unseen
            named = runs_named(launch.workspace, name, launch.resolved.provider.endpoints()).runs
            launch.runs = [run for run in named if is_growing or run.status.get("_launch") == launch.submission.launch]
        if not launch.runs:
            say("\n" + (fact := f"Interrupted. If {name} had already started, `offsite ps` lists it."))
        elif is_local:
            say(f"\nStopping {name}.")
            summary.print_ends(stop(launch.runs, self.console))
            fact = f"Interrupted. {name} has been stopped."
        else:
            say("\n" + (fact := f"Detached. {name} carries on."))
            follow = f"offsite {summary.follow_verb(launch.runs)} {name}"
            print_fields([("to follow", follow), ("to stop", f"offsite stop {name}")], True)
        if self.as_json:
            print_json(error_value(OffsiteError(fact, "", f"See `offsite show {name}`.", "interrupted")))
        return 130
