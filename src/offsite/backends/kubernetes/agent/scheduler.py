"""Runs a launch as a Job. Whatever takes rights in the cluster is done by the client's kubectl."""

import contextlib
import os
import time
from typing import Dict, List, Optional, Sequence, Set

from offsite.agent.client_link import ask_client
from offsite.agent.runs.needs import find_needed
from offsite.agent.runs.spec import grace_of, starts_own_tasks
from offsite.agent.runs.volumes import require_lasting
from offsite.agent.schedulers.base import ANY_NUMBER, Allocation, JobObservation, Scheduler, count_of, make_offer
from offsite.agent.schedulers.batch import packing
from offsite.agent.schedulers.batch.job_evidence import has_run
from offsite.shared import files, host, shares
from offsite.shared.errors import BusyError, OffsiteError, UsageError
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.replies import Offer, Survey
from offsite.shared.schema import POD_VARIABLE, End, Gpus, JobKeys, Spec

from .allocation import PodAllocation
from .launches import Handle, Plan, handle_of, indices_of, plan_file
from .observing import judge, unconfirmed
from .questions import Awaited, JobOrder, Listing, job_name

CLEAN_UP_SECONDS, ARCHIVE_SECONDS = 30, 600  # that a pod has after the job's grace
# `clean` removes the plan, and perhaps the agent, once the launch's runs have ended.
_IF_WANTED = '[ -e "$0" ] || exit 0; exec "$@"'


class Kubernetes(Scheduler):
    uses_login_shell = False
    _may_queue = True

    def survey(self) -> Survey:
        survey: Survey = ask_client("survey")
        return survey

    def offer(self, job: JobKeys, gpus: Optional[Gpus], compare: bool) -> Offer:
        """Few users can see how full the nodes are, so mostly it is `submit` that finds out whether there is room."""
        if gpus and gpus["count"] == "all":
            gpus = {**gpus, "count": ask_client("most_gpus", gpu_type=gpus["type"])}
        free = self.survey()["partitions"][0]["gpus_free"] if compare and count_of(gpus) else None
        if free is None:
            return make_offer(ANY_NUMBER, ANY_NUMBER, gpus=gpus)
        room = free * shares.how_many(shares.fraction_of(gpus)) // (count_of(gpus) * job["nodes"])
        return make_offer(ANY_NUMBER, room, f"{free} GPUs are free for the namespace", gpus)

    def reserve(self, spec: Spec, may_queue: bool) -> None:
        self._may_queue = may_queue

    def render(self, specs: Sequence[Spec]) -> str:
        return str(ask_client("render", order=self._order(specs)))

    def submit(self, attempts: Sequence[Attempt]) -> List[str]:
        specs = [attempt.spec for attempt in attempts]
        order, size, nodes = self._order(specs), packing.pack_size(specs), specs[0]["job"]["nodes"]
        packs = [attempts[start : start + size] for start in range(0, len(attempts), size)]
        plan = Plan(launch=specs[0]["launch"], nodes=nodes, packs=[[each.run.path for each in pack] for pack in packs])
        files.make_private_folder(os.path.dirname(plan_file(specs[0])))
        files.replace_json(plan_file(specs[0]), plan)
        try:
            notices: List[str] = ask_client("create", order=order)
            if not self._may_queue:
                self._require_room(order["name"], nodes)
            # No pod starts an attempt before this, so a launch can be undone.
            for number, pack in enumerate(packs):
                handle = Handle(jobs=[order["name"]], index=number * nodes, held=order["held"])
                if len(pack) > 1:
                    handle["pack"] = [each.run.name for each in pack]
                for attempt in pack:
                    attempt.record_submission(handle, sync=False)
        except BaseException:
            with contextlib.suppress(OffsiteError):
                ask_client("delete", job=order["name"], indices=None)
            raise
        return [*notices, *packing.notices(specs), *_notices(specs[0]["job"], len(packs))]

    def _order(self, specs: Sequence[Spec]) -> JobOrder:
        spec = packing.job_spec(specs)
        job, packs = spec["job"], -(-len(specs) // packing.pack_size(specs))
        _check(spec)
        words = host.agent_command(f"{__package__}.pod", plan_file(spec))
        return {
            "name": job_name(spec["name"], spec["launch"]),
            "run": spec["name"].partition("/")[0],
            "project": spec["project"] + " " + spec["place"]["root"],
            "words": ["sh", "-c", _IF_WANTED, plan_file(spec), *words],
            "pods": packs * job["nodes"],
            "at_once": min(packs, job["parallel"] or (1 if job["nodes"] > 1 else packs)) * job["nodes"],
            "nodes": job["nodes"],
            "attempts": job["attempts"],
            "gpus": count_of(spec["gpus"]),
            "gpu_type": spec["gpus"]["type"] if spec["gpus"] else None,
            "cpus": job["cpus"],
            "memory": job["memory"],
            "grace": grace_of(job) + CLEAN_UP_SECONDS + (ARCHIVE_SECONDS if spec["target"]["archive"] else 0),
            "held": not all(need["is_here"] for need in spec["needs"]),
            "after": _awaited(spec),
        }

    def _require_room(self, name: str, nodes: int) -> None:
        give_up = time.monotonic() + self.timeout
        while True:
            job = self._list([name]).get(name)
            pods = [pod for pod in job["pods"] if pod["index"] < nodes] if job else []
            if len(pods) >= nodes and all(pod["node"] for pod in pods):
                return
            waits = list(filter(None, [job and job["wait"], *(pod["wait"] for pod in pods)]))
            if time.monotonic() > give_up or any(wait["reason"] not in ("pending", "in_queue") for wait in waits):
                evidence, hint = waits[0]["message"] if waits else "", "Leave out --no-queue to wait for a place."
                raise BusyError("The cluster has no room for the job now.", evidence, hint, "no_room")
            time.sleep(0.2)

    def _list(self, names: Sequence[str]) -> Listing:
        listing: Listing = ask_client("jobs", names=sorted(set(names))) if names else {}
        return listing

    def observe(self, attempts: Sequence[Attempt]) -> List[JobObservation]:
        handles = list(map(handle_of, attempts))
        listing = self._list([handle["jobs"][0] for handle in handles if handle])
        seen = [
            judge(attempt, handle, listing.get(handle["jobs"][0])) if handle else unconfirmed(attempt)
            for attempt, handle in zip(attempts, handles)
        ]
        # Otherwise a Job whose pods cannot start would go on making them.
        hopeless = [each for each, it in zip(attempts, seen) if it.end and it.end["reason"] == "job_failed"]
        with contextlib.suppress(OffsiteError):
            self.cancel(hopeless, running_too=True)
        return seen

    def release(self, attempts: Sequence[Attempt]) -> None:
        held = [(attempt, handle) for attempt, handle in zip(attempts, map(handle_of, attempts)) if handle]
        held = [(attempt, handle) for attempt, handle in held if handle["held"]]
        for name in {handle["jobs"][0] for _, handle in held}:
            ask_client("release", job=name)
        for attempt, handle in held:
            handle["held"] = False
            attempt.record_submission(handle)

    def cancel(self, attempts: Sequence[Attempt], running_too: bool) -> None:
        """A Job goes with its last run. Until then, a pod for a run that has ended finds that out, and exits."""
        launches: Dict[str, List[Attempt]] = {}
        for attempt in attempts:
            if handle_of(attempt) and (running_too or not has_run(attempt) or attempt.end()):
                launches.setdefault(attempt.spec["launch"], []).append(attempt)
        for leaving in launches.values():
            name, staying = job_name(leaving[0].spec["name"], leaving[0].spec["launch"]), _staying(leaving)
            own = _indices([each for each in leaving if has_run(each)]) - _indices(staying)
            if not staying or (running_too and own):
                ask_client("delete", job=name, indices=sorted(own) if staying else None)

    def allocate(self, attempt: Attempt) -> Optional[Allocation]:
        return PodAllocation(attempt, job_name(attempt.spec["name"], attempt.spec["launch"]))

    def may_be_signalling(self, attempt: Attempt) -> bool:
        return False  # only the pod's first process is signalled

    def explain_termination(self, attempt: Attempt) -> End:
        pod = os.environ[POD_VARIABLE]
        return make_end("preempted", f"Kubernetes ended the pod {pod}: it was evicted, preempted or deleted.")

    def recall(self, attempt: Attempt) -> List[str]:
        pods = attempt.started().get("hosts")
        return list(ask_client("events", pods=pods)) if pods else []


def _check(spec: Spec) -> None:
    if spec["job"]["nodes"] > 1 and starts_own_tasks(spec):
        fact = "A batch script or srun cannot reach the other nodes of a Kubernetes Job."
        hint = (
            "Make the trainer's own line the command. It is started on every node, where `torchrun` finds the others."
        )
        raise UsageError(fact, "", hint, "unsupported")
    kept = {"root": spec["root"], "scratch": spec["scratch"], "in_place": spec["work"], "output": spec["output"]}
    for key, path in {**kept, "archive": spec["archive"]}.items():
        if path:
            require_lasting(f"`{key}`", path)


def _notices(job: JobKeys, trials: int) -> List[str]:
    if job["nodes"] == 1 or trials == 1 or job["parallel"]:
        return []
    why = "Kubernetes places pods one by one, so trials on several nodes could each get too few."
    return [f"The trials run one at a time. {why} If there is room for more at once, give --parallel."]


def _awaited(spec: Spec) -> List[Awaited]:
    """The pods of the runs that it needs."""
    awaited: Dict[str, Awaited] = {}
    for need in spec["needs"]:
        for run in (find_needed(spec["project"], each) if need["is_here"] else None for each in need["runs"]):
            attempt = run and run.latest()
            handle = handle_of(attempt) if attempt and attempt.spec["scheduler"] == spec["scheduler"] else None
            if attempt and handle and not attempt.end():
                name, indices = handle["jobs"][0], list(indices_of(attempt, handle)) if "/" in need["name"] else None
                awaited[f"{name} {indices}"] = {"job": name, "indices": indices}
    return list(awaited.values())


def _staying(leaving: Sequence[Attempt]) -> List[Attempt]:
    """The other live runs of their launch."""
    spec, staying = leaving[0].spec, []
    plan: Optional[Plan] = files.read_cache(plan_file(spec))
    for path in {path for pack in (plan["packs"] if plan else []) for path in pack} - {a.run.path for a in leaving}:
        with contextlib.suppress(OffsiteError):  # it has been removed
            attempt = RunFolder(path).latest()
            if attempt.spec["launch"] == spec["launch"] and not attempt.end():
                staying.append(attempt)
    return staying


def _indices(attempts: Sequence[Attempt]) -> Set[int]:
    handles = zip(attempts, map(handle_of, attempts))
    return {index for attempt, handle in handles if handle for index in indices_of(attempt, handle)}


SCHEDULER = Kubernetes
