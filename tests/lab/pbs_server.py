"""A stand-in for the server of OpenPBS or Torque, which no package provides. Its jobs really run, on the lab's hosts.

tests/cluster/test_pbs_stand_in.py holds its replies to those of a real OpenPBS 23.06.
"""

import contextlib
import getopt
import os
import re
import shlex
import signal
import threading
import time
from dataclasses import dataclass, field

KILL_DELAY = {"pro": 10, "torque": 2}
USAGE = "usage: qsub [-a date_time] [-A account_string] [-c interval]\n"
RESOURCES = {"select", "place", "nodes", "walltime", "mem", "pmem", "ncpus", "ngpus"}
OF_A_CHUNK = {"mem", "vmem", "ncpus", "ngpus", "mpiprocs"}


class RefusalError(Exception):
    """The status and the words of a failed command."""


@dataclass
class Job:
    number: int
    element: int | None
    user: str
    folder: str
    script: str
    options: dict
    resources: dict
    after: list
    throttle: int = 0
    state: str = "Q"
    comment: str = ""
    status: int | None = None
    queued: float = field(default_factory=time.time)
    started: float = 0
    suspended: float = 0  # Since when.
    paused: float = 0  # For how long in all.
    kill_at: float = 0
    cards: dict = field(default_factory=dict)  # The GPUs on each of its hosts.
    tasks: list = field(default_factory=list)
    last_words: str = ""
    runs: int = 0
    is_requeued: bool = False  # Once its processes have ended.

    @property
    def id(self):
        return f"{self.number}{'' if self.element is None else f'[{self.element}]'}.pbs"

    @property
    def shape(self):
        """How many hosts, and how many GPUs on each."""
        chunk = self.resources.get("select") or self.resources.get("nodes") or "1"
        gpus = re.search(r"gpus=(\d+)", chunk)
        return int(chunk.partition(":")[0]), int(gpus[1]) if gpus else 0

    @property
    def limit(self):
        hours, minutes, seconds = map(int, self.resources["walltime"].split(":"))
        return hours * 3600 + minutes * 60 + seconds


class Server:
    def __init__(self, login, nodes, form, history, names_gpus):
        self.names_gpus = names_gpus
        self.login, self.nodes, self.form, self.history = login, nodes, form, history
        self.pro = form == "pro"
        self.over = "F" if self.pro else "C"
        self.largest_array = 10000
        self.jobs = []
        self.lock = threading.RLock()

    def qsub(self, words, user, folder):
        try:
            given, (path,) = getopt.getopt(words, f"A:hj:l:m:N:o:q:r:v:W:{'J' if self.pro else 't'}:")
        except getopt.GetoptError as error:
            raise RefusalError(2, f"qsub: invalid option -- '{error.opt}'\n{USAGE}") from None
        script = self.login.path(f"{folder}/{path}").read_text()
        lines = [shlex.split(line) for line in re.findall(r"(?m)^#PBS (.*)", script)]
        given = [(line[0], " ".join(line[1:])) for line in lines] + given
        options = {"-N": path, "-q": "workq"} | dict(given)
        items = [item.partition("=") for name, value in given if name == "-l" for item in value.split(",")]
        resources = {"walltime": "01:00:00"} | {name: value for name, _, value in items}
        self._check(options, resources)
        elements, throttle = [None], 0
        if span := options.get("-J") or options.get("-t"):
            low, high, throttle = (int(n or 0) for n in re.fullmatch(r"(\d+)-(\d+)%?(\d*)", span).groups())
            if self.pro and low >= high:
                raise RefusalError(2, f"qsub: illegal -J value\n{USAGE}")
            if self.pro and options.get("-r") == "n":
                raise RefusalError(2, f"qsub:  cannot submit non-rerunable Array Job\n{USAGE}")
            if high - low >= self.largest_array:
                raise RefusalError(1, "qsub: Array job exceeds server or queue size limit\n")
            elements = range(low, high + 1)
        after = []
        for kind, *ids in (each.split(":") for each in options.get("-W", "").partition("depend=")[2].split(",")):
            for earlier in ids:
                if not self._live(earlier) or (not self.pro and ("[]" in earlier) != kind.endswith("array")):
                    raise RefusalError(153, f"qsub: Unknown Job Id {earlier}\n")
            after += ids
        number = self.jobs[-1].number + 1 if self.jobs else 0
        self.jobs += [Job(number, n, user, folder, script, options, resources, after, throttle) for n in elements]
        return 0, f"{number}{'[]' if span else ''}.pbs\n", ""

    def qstat(self, words, user, folder):
        if words == ["--version"]:
            return (0, "pbs_version = 23.06.06\n", "") if self.pro else (0, "", "Version: 6.1.3\nCommit: 0\n")
        if "-Q" in words:
            count = {state: sum(job.state == state for job in self.jobs) for state in "QHR"}
            states = "Transit:0 Queued:{Q} Held:{H} Waiting:0 Running:{R} Exiting:0 Begun:0 ".format(**count)
            return 0, record("Queue: workq", {"queue_type": "Execution", "state_count": states}), ""
        assert self.pro or "-x" not in words, "to Torque, -x means XML"
        status, stdout, stderr = 0, "", ""
        for name in (word for word in words if word[0] != "-"):
            jobs, live = self._named(name), self._live(re.sub(r"\[\d+\]", "[]", name))
            name = name.partition(".")[0] + ".pbs"
            if "-x" in words and not self.history:
                stderr += f"qstat: PBS is not configured to maintain job history {name}\n"
            elif not jobs or not (live or self.history):
                status, stderr = 153, stderr + f"qstat: Unknown Job Id {name}\n"
            elif self.pro and not live and "-x" not in words:
                status = 35
                stderr += f"qstat: {name} Job has finished, use -x or -H to obtain historical job information\n"
            else:
                stdout += "".join(record(f"Job Id: {job.id}", self._describe(job, live)) for job in jobs)
        return status, stdout, stderr

    def qdel(self, words, user, folder):
        if self.pro and len(words) > 1 and re.search(r"\[\d", " ".join(words)):
            raise RefusalError(162, "Communication failure.\n")  # The real server may have crashed.
        if span := re.fullmatch(r"(\d+)\[(\d+)-(\d+)\].*", words[0]):
            words = [job.id for n in range(int(span[2]), int(span[3]) + 1) for job in self._live(f"{span[1]}[{n}]")]
        status, stderr = 0, ""
        for name in words:
            full = name.partition(".")[0] + ".pbs"
            if self.pro and not self._live(name) and self._live(re.sub(r"\[\d+\]", "[]", name)):
                status, stderr = 55, stderr + f"qdel: Request invalid for finished array subjob {full}\n"
            elif self.history and self._named(name) and not self._live(name):
                status, stderr = 35, stderr + f"qdel: Job has finished {full}\n"
            elif not self._live(name):
                status, stderr = 153, stderr + f"qdel: Unknown Job Id {full}\n"
            for job in self._live(name):
                self.end(job, 271)
        return status, "", stderr

    def qhold(self, words, user, folder):
        for job in (job for name in words for job in self._live(name)):
            job.options["-h"] = ""
        return 0, "", ""

    def qrls(self, words, user, folder):
        for job in (job for name in words for job in self._live(name)):
            job.options.pop("-h", None)
        return 0, "", ""

    def qalter(self, words, user, folder):
        _, resource, name = words
        (job,) = self._live(name)
        job.resources.update([resource.split("=")])
        return 0, "", ""

    def qsig(self, words, user, folder):
        """How PBS preempts by default. The time spent suspended does not count towards the limit."""
        _, action, name = words
        (job,) = self._live(name)
        if action == "suspend":
            job.suspended = time.time()
        else:
            job.paused, job.suspended = job.paused + time.time() - job.suspended, 0
        signal_tasks(job, signal.SIGSTOP if action == "suspend" else signal.SIGCONT)
        return 0, "", ""

    def qselect(self, words, user, folder):
        name = dict(getopt.getopt(words, "N:u:")[0])["-N"]
        found = {re.sub(r"\[\d+\]", "[]", job.id) for job in self._live() if job.options["-N"] == name}
        return 0, "".join(f"{each}\n" for each in sorted(found)), ""

    def pbsnodes(self, words, user, folder):
        text = ""
        for node in self.nodes:
            values = {"state": "free" if node.is_on else "down"}
            free = self._free(node)
            if self.pro:
                values |= {"resources_available.ncpus": 16, "resources_available.ngpus": len(node.gpus)}
                values |= {"resources_assigned.ngpus": len(node.gpus) - len(free)}
            else:
                states = ("Unallocated" if n in free else "Exclusive" for n in range(len(node.gpus)))
                values |= {"np": 16, "gpus": len(node.gpus), "gpu_status": ",".join(f"gpu_state={s}" for s in states)}
            text += node.name + "\n" + "".join(f"     {key} = {value}\n" for key, value in values.items()) + "\n"
        return 0, text, ""

    def pbsdsh(self, words, job_id):
        """As the real one, it passes on neither its variables nor its input, and does not tell how the task ended."""
        with self.lock:
            job = self._named(job_id)[0]
            (flag, place), command = words[:2], words[3 if self.pro else 2 :]
            assert flag == ("-n" if self.pro else "-h")
            node = self._slots(job)[int(place)] if self.pro else next(n for n in job.cards if n.name == place)
            task = self._spawn(job, node, command)
        task.wait(3600)
        return 0, "", ""

    def preempt(self):
        """As with `preempt_order = RD`: a running job is requeued if it may be, and otherwise deleted."""
        for job in (job for job in self.jobs if job.state == "R"):
            job.is_requeued = job.options.get("-r") != "n"
            job.comment = "" if job.is_requeued else "Job run and terminated by Scheduler@pbs"
            self.end(job, 271)

    def end(self, job, status, last_words=""):
        if job.state != "R":
            is_followed = self.pro and job.element is None and any(map(self._live, job.after))
            job.state = self.over
            # OpenPBS deletes what comes after a job that is deleted while it waits for another.
            for later in self._live() if is_followed else ():
                if job.id in later.after:
                    self.end(later, status)
        elif not job.kill_at:
            job.status, job.last_words, job.kill_at = status, last_words, time.time() + KILL_DELAY[self.form]
            signal_tasks(job, signal.SIGTERM)

    def tick(self):
        for job in self._live():
            if job.state != "R":
                self._schedule(job)
            elif not job.tasks[0].running or (job.kill_at and time.time() > job.kill_at):
                self._finish(job)
            elif not job.suspended and time.time() > job.started + job.paused + job.limit:
                words = f"=>> PBS: job killed: walltime {job.limit + 1} exceeded limit {job.limit}\n"
                self.end(job, -29 if self.pro else -11, words)

    def _check(self, options, resources):
        if options["-q"] != "workq":
            raise RefusalError(170, "qsub: Unknown queue\n")
        if not re.fullmatch(r"[\w.+-]+", options["-N"]):
            raise RefusalError(2, f"qsub: illegal -N value\n{USAGE}")
        for name in resources.keys() & OF_A_CHUNK if self.pro and resources.keys() & {"select", "place"} else ():
            raise RefusalError(1, f'qsub: "-lresource=" cannot be used with "select" or "place", resource is: {name}\n')
        for name in resources.keys() - (RESOURCES if self.pro else RESOURCES - {"select", "place", "ngpus"}):
            raise RefusalError(187, f"qsub: Unknown resource Resource_List.{name}\n")
        if self.pro and "gpus" in resources.get("nodes", ""):
            raise RefusalError(241, "qsub: node(s) specification error\n")

    def _named(self, name):
        number = name.partition(".")[0]
        return [job for job in self.jobs if number in (job.id.partition(".")[0], f"{job.number}[]")]

    def _live(self, name=None):
        return [job for job in (self._named(name) if name else self.jobs) if job.state != self.over]

    def _free(self, node):
        taken = [card for job in self._live() for card in job.cards.get(node, ())]
        return [card for card in range(len(node.gpus)) if card not in taken]

    def _slots(self, job):
        count = re.search(r"(?:mpiprocs|ppn)=(\d+)", job.resources.get("select") or job.resources.get("nodes", ""))
        return [node for node in job.cards for _ in range(int(count[1]) if count else 1)]

    def _schedule(self, job):
        count, gpus = job.shape
        job.state = "H" if "-h" in job.options or any(map(self._live, job.after)) else "Q"
        running = sum(each.number == job.number and each.state == "R" for each in self.jobs)
        fitting = [node for node in self.nodes if node.is_on and len(self._free(node)) >= gpus][:count]
        if job.state == "H" or 0 < job.throttle <= running:
            return
        if len(fitting) < count:
            most, free = (max(len(cards(node)) for node in self.nodes) for cards in (lambda n: n.gpus, self._free))
            verdict = "Can Never Run" if gpus > most else "Not Running"
            job.comment = f"{verdict}: Insufficient amount of resource: ngpus (R: {gpus} A: {free} T: {most})"
            return
        job.cards = {node: self._free(node)[:gpus] for node in fitting}
        job.state, job.started, job.comment = "R", time.time(), ""
        job.runs += 1
        spool = f"/tmp/pbs-{job.id}"
        fitting[0].write(f"{spool}.sh", job.script, mode=0o755)
        fitting[0].write(f"{spool}.nodes", "".join(f"{node.name}\n" for node in self._slots(job)))
        self._spawn(job, fitting[0], [f"{spool}.sh"], PBS_NODEFILE=f"{spool}.nodes")

    def _spawn(self, job, node, words, **env):
        env |= {"PBS_JOBID": job.id, "PBS_JOBNAME": job.options["-N"], "PBS_O_WORKDIR": job.folder}
        env |= dict(item.split("=", 1) for item in job.options.get("-v", "").split(",") if item)
        env["PBS_ARRAY_INDEX" if self.pro else "PBS_ARRAYID"] = job.element
        if self.pro and self.names_gpus:  # As its cgroups hook does.
            env["CUDA_VISIBLE_DEVICES"] = ",".join(node.gpus[card].uuid for card in job.cards[node])
        elif self.names_gpus:
            env["PBS_GPUFILE"] = f"/tmp/pbs-{job.id}.gpus"
            node.write(env["PBS_GPUFILE"], "".join(f"{n.name}-gpu{c}\n" for n in job.cards for c in job.cards[n]))
        job.tasks.append(node.spawn(*words, user=job.user, env=env))
        return job.tasks[-1]

    def _finish(self, job):
        signal_tasks(job, signal.SIGKILL)
        is_lost = not next(iter(job.cards)).is_on
        if job.is_requeued or (is_lost and job.options.get("-r") != "n"):
            job.state, job.status, job.kill_at, job.cards, job.tasks, job.is_requeued = "Q", None, 0, {}, [], False
            return
        job.state = self.over
        if is_lost:
            job.status = -14 if self.pro else -4
            return
        job.status = job.tasks[0].result().status if job.status is None else job.status
        # The log is copied from the node only now.
        name = job.options.get("-o", f"{job.options['-N']}.o{job.number}")
        if job.element is not None:
            name = name.replace("^array_index^", str(job.element)) if self.pro else f"{name}-{job.element}"
        if self.login.path(job.folder).is_dir():
            self.login.write(f"{job.folder}/{name}", job.tasks[0].output + job.last_words, user=job.user)

    def _describe(self, job, parent_lives):
        suffix = "" if self.pro or job.element is None else f"-{job.element}"
        state = "X" if job.state == "F" and parent_lives else "S" if job.suspended else job.state
        state = "Q" if state == "H" and self.pro and job.element is not None else state
        values = {"Job_Name": job.options["-N"] + suffix, "Job_Owner": f"{job.user}@pbs", "job_state": state}
        values |= {"queue": "workq", "qtime": time.ctime(job.queued), "comment": job.comment}
        values["Hold_Types"] = "s" * any(map(self._live, job.after)) + "u" * ("-h" in job.options) or "n"
        if job.element is not None and job.state == "F" and not (self.history and job.runs):
            return values | {"comment": "Subjob finished", "Exit_status": "2"}  # Only the array's attributes are left.
        values |= {"run_count": job.runs, "substate": 60} if job.is_requeued else {"run_count": job.runs}
        values |= {f"Resource_List.{name}": value for name, value in job.resources.items()}
        values |= {"depend": ":".join(job.after), "exec_host": "+".join(f"{node.name}/0" for node in job.cards)}
        values["stime" if self.pro else "start_time"] = job.started and time.ctime(job.started)
        if job.state == self.over and job.status is not None:
            values["Exit_status" if self.pro else "exit_status"] = str(job.status)
        return {key: value for key, value in values.items() if value}


def signal_tasks(job, number):
    """PBS signals the processes in each task's session, and no others."""
    sessions = {task.pid for task in job.tasks}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) in sessions:
                os.kill(pid, number)
    for task in job.tasks if number != signal.SIGSTOP else ():
        task._popen.send_signal(signal.SIGCONT)  # nsenter stops itself when its child is stopped.


def record(heading, values):
    """Long lines are cut in mid-word."""
    lines = (f"    {key} = {value}" for key, value in values.items())
    cut = ("\n\t".join([line[:79], *re.findall(".{1,70}", line[79:])]) for line in lines)
    return "\n".join([heading, *cut]) + "\n\n"
