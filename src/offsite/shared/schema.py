"""The types of what a run's folder holds, and of what is said about a run. docs/records.md describes the files.

Durations are seconds, sizes are bytes, and moments are seconds since 1970. A key that is added needs a default in
records/defaults.py, because runs that an older release launched lack it.
"""

from typing import Any, Dict, List, Optional, Union

from .compat import Literal, NotRequired, TypedDict

NO_SCHEDULER = "direct"  # the spec's `scheduler` on a plain host
IN_HOLD = "hold"  # and that of a run inside a hold
HOLD_COMMAND = ["(hold)"]  # of the run that keeps a hold's allocation
BEING_SUBMITTED = "Being submitted."  # the message of a run whose launch may yet fail
CONTAINER_TOOL_KEYS = ("mounts", "container_args", "container_tool", "build_args")
ALL_RESULTS = "."  # as an input's pattern
STORE_ACCESS = "(archive)"  # among a launch's secrets, but not for the job: the keys to its bucket
HOLD_VARIABLE = "OFFSITE_HOLD_SECONDS"  # in an interactive allocation: how long it lasts with nobody inside
POD_VARIABLE = "OFFSITE_POD"  # in a Kubernetes pod: its name

State = Literal["queued", "preparing", "running", "succeeded", "failed", "stopped", "timed_out", "preempted", "lost"]
Command = Union[str, List[str]]  # a string for bash, or exact words
Table = Dict[str, Any]  # keys as the user wrote them, which only config/ reads


class Location(TypedDict):
    """Where a run is, as the client knows it. It never says how to reach the host."""

    target: str
    host: str  # the name that the user gave
    root: str


class RunRef(TypedDict):
    """How a request names a run."""

    project: str
    name: str
    id: Optional[str]  # None for a run that is too damaged to have one
    rank: int


class HoldRef(TypedDict):
    project: str
    name: str


class ContainerId(TypedDict):
    rental: str  # the provider's id, or empty
    start: str  # differs after each stop


class ProcessId(TypedDict):
    """Names a process in a way that survives a reused pid, a reboot and a shared disk."""

    machine: str
    boot: str
    space: str
    pid: int
    born: str
    container: NotRequired[ContainerId]  # only in a rented one


class Gpus(TypedDict):
    """For each node."""

    count: Union[int, Literal["all"]]
    type: Optional[str]
    fraction: NotRequired[Optional[float]]  # of its one card
    implied: NotRequired[bool]  # not asked for in so many words, so a host without GPUs will do


class EnvironmentKeys(TypedDict):
    python: Optional[str]
    venv: Optional[str]
    conda: Optional[str]
    modules: List[str]
    modules_file: Optional[str]
    activate: List[str]
    requirements: Union[str, Literal[False], None]
    extras: List[str]
    pip_args: List[str]
    setup: List[str]
    prepare: List[str]
    image: Optional[str]
    dockerfile: Optional[str]
    build_args: Dict[str, str]
    mounts: List[str]
    container_args: List[str]
    container_tool: Optional[str]
    numa_node: Optional[int]


class JobKeys(EnvironmentKeys):
    """The client's `Job`, less the keys that only the client reads."""

    cwd: Optional[str]
    vars: Dict[str, str]
    env: Dict[str, str]
    secrets: List[str]
    env_file: List[str]
    config: Optional[str]
    ref: Optional[str]
    in_place: Optional[str]
    tmux: bool
    data: List[str]
    needs: List[str]
    inputs: Dict[str, str]
    bwlimit: Optional[int]
    gpus: Optional[Gpus]
    gpu_memory: Optional[int]
    gpu_ids: List[int]
    force: bool
    nodes: int
    cpus: Optional[int]
    memory: Optional[int]
    launcher: Optional[str]
    scale_with_gpus: List[str]
    time: Optional[float]
    grace: Optional[float]
    warn_signal: Optional[str]
    attempts: int
    stall: Optional[float]
    retry_on: List[str]
    checkpoint: Optional[str]
    resume_args: Optional[Command]
    output: Optional[str]
    results: List[str]
    pull: bool
    metric: Optional[str]
    metrics_file: Optional[str]
    tags: List[str]
    note: Optional[str]
    hints: Dict[str, str]
    notify: Optional[str]
    sweep: Optional[str]
    parallel: Optional[int]
    mean_over: List[str]
    early_stop: bool
    early_stop_after: int
    early_stop_factor: float
    environments: Dict[str, EnvironmentKeys]
    partition: Optional[str]
    account: Optional[str]
    qos: Optional[str]
    cluster: Optional[str]
    scheduler_args: List[str]
    idle: float
    tpu: Optional[str]
    spot: bool
    keep: bool
    vm: Optional[str]


class TargetKeys(TypedDict):
    """The client's `Target`. Each back end's own keys are there too, and it declares them in a subclass."""

    name: str
    kind: str
    hosts: List[str]
    configured: bool
    root: str
    scratch: Optional[str]
    archive: Optional[str]
    s3_endpoint: Optional[str]
    timeout: float
    gpu_busy_percent: float
    defaults: Table
    hold: Optional[HoldRef]  # inside which the run is
    machine_class: Optional[str]  # MODULE:CLASS of the agent's CloudMachine
    runs_images: bool  # whether the agent is already inside the job's `image`


class BatchScript(TypedDict):
    """The user's own script, with which the command begins."""

    given: str  # the command's first word
    path: str  # under the work folder
    text: str
    keys: Table  # the job keys that its directives ask for
    start: List[str]  # the words that run it
    array: Any
    notices: List[str]


class WrittenJob(TypedDict):
    """A job as it was written, which `resume` builds on for any target."""

    job_name: Optional[str]
    table: Table
    flags: Table
    arguments: List[str]
    script: Optional[BatchScript]


class Git(TypedDict):
    commit: Optional[str]
    changed: List[str]
    describe: NotRequired[Optional[str]]
    state: NotRequired[Optional[str]]


class Leader(TypedDict):
    """Where rank 0 listens."""

    addresses: List[str]
    port: int


class RankGroupSpec(TypedDict, total=False):
    """Empty on one node."""

    token: str
    leader: Optional[Leader]
    # On plain hosts: every rank's host, rank 0's records and work folder, and whether this rank uses that folder.
    places: List[Location]
    folder: str
    work: str
    shares_work: bool


class NeededRun(TypedDict):
    name: str
    id: str
    root: str  # as its own host spells it


class Need(TypedDict):
    """A run, or the trials of a sweep, that must succeed first."""

    name: str
    runs: List[NeededRun]
    is_here: bool  # whether this host sees their records, and the results that are wanted of them


class Dependant(TypedDict):
    """In a run's needed-by/: a launch that waits for it."""

    name: str
    launch: str
    place: Location


class Input(TypedDict):
    """A result of another run. The keys after `pattern` are there once it has been copied to the run's host."""

    run: str
    id: str
    pattern: str
    match: NotRequired[str]  # its path among that run's results
    checksum: NotRequired[str]  # SHA-256 of a file, or of a folder's list of paths and checksums
    size: NotRequired[int]


class InputMatch(TypedDict):
    """What an input's pattern has found."""

    match: str
    is_file: bool
    version: str  # of data, which its copy becomes
    left_out: str  # the links that could not be followed


class InputCopy(TypedDict):
    """In needs.json, by its path in the work folder: an input on the host that uses it."""

    match: str
    checksum: str
    size: int
    location: str
    left_out: str


class Original(TypedDict):
    """The run that a rerun repeats."""

    name: str
    id: str
    packages: Optional[Dict[str, str]]  # each one's version, if they were recorded


class CodeFields(TypedDict):
    """The part of a spec that `resume` keeps, unless it is told to --sync."""

    snapshot: Optional[str]  # None in place
    git: Optional[Git]
    skipped: List[str]  # what was left out
    subfolder: str  # where the command starts
    nest: str  # where the project lies in a copy that begins above it
    config: Optional[str]  # for {{config}}: a path under the work folder
    dependency_files: Dict[str, str]  # each one's hash


class LaunchFields(CodeFields):
    """The part of a spec that the runs of one launch share on one host."""

    project: str
    launch: str  # a random id
    place: Location
    scheduler: str  # NO_SCHEDULER, IN_HOLD, or the kind of the back end that has it
    job: JobKeys
    target: TargetKeys
    request: WrittenJob
    command: Command  # with its placeholders not yet filled
    command_name: str
    script: Optional[str]  # the path of the user's own batch script under the work folder
    script_text: Optional[str]
    from_script: List[str]  # the job keys whose values are that script's own
    calls_srun: bool  # whether the command, or a shell script that it names, does
    excerpts: Dict[str, str]  # the lines of the command's scripts that name GPUs, launchers or a scheduler
    vars: Dict[str, str]  # placeholders that stand for one value
    words: Dict[str, List[str]]  # and those that stand for several words
    config_text: Optional[str]  # for {{config}}: a trial's content
    gpus: Optional[Gpus]
    data: Dict[str, str]  # for each path of the `data` key, and each input that has been copied, where it is
    needs: List[Need]  # what it has yet to wait for
    inputs: Dict[str, Input]  # by their paths in the work folder
    original: Optional[Original]
    default_index: Optional[str]  # pip's, if no other is set
    guessed_requirements: bool  # whether offsite chose the dependency file, and so may pass it over
    rank: int
    gang: RankGroupSpec
    pool: List[Location]  # for a sweep on several plain hosts: those that may start it, which share its disk


class TrialFields(TypedDict, total=False):
    """What sets a trial apart from the others."""

    label: Optional[str]
    settings: Optional[Dict[str, str]]
    vars: Dict[str, str]
    words: Dict[str, List[str]]
    config_text: Optional[str]


class PlannedRun(TrialFields):
    """One run's own part of a launch."""

    id: str
    name: str  # a trial's is SWEEP/NN
    after: int  # the attempt that the client saw last, and 0 for a new run
    supersedes: NotRequired[bool]  # whether it may replace a withdrawn run of the same id
    resumed: NotRequired[bool]


class DraftSpec(LaunchFields):
    """A spec without what only the host knows."""

    id: str
    name: str
    label: NotRequired[Optional[str]]
    settings: NotRequired[Optional[Dict[str, str]]]


class PlacedSpec(DraftSpec):
    """With the host's absolute paths."""

    root: str
    scratch: str
    store: str  # of code snapshots
    work: str
    cwd: str
    output: str
    archive: Optional[str]
    in_place: bool  # whether `work` is the user's own folder
    fixed_output: bool  # and whether `output` is


class Spec(PlacedSpec):
    """spec.json: an attempt's settings."""

    format: int
    created: float
    run_created: float
    first_attempt: int
    last_attempt: int
    agent: str  # its folder
    launcher: ProcessId
    leader_folder: Optional[str]  # rank 0's records, for a rank that a scheduler has started
    resumed: bool  # whether its launch was a `resume`
    ran_at: Optional[Location]  # after a move: where the attempt ran


class RunIdentity(TypedDict):
    """run.json. A rank that a scheduler has started has only the first two."""

    format: int
    id: str
    project: NotRequired[str]
    created: NotRequired[float]


class Submission(TypedDict):
    """submission.json. A scheduler declares its own keys in a subclass."""

    owner: NotRequired[ProcessId]  # on a plain host, the dispatcher
    pool: NotRequired[str]  # the list of trials that several hosts take it from, under the launch's folder
    held: NotRequired[bool]  # the scheduler does not start it until offsite says that its needs are met


class TrialMove(TypedDict):
    """Of waiting trials, to a host with another disk."""

    id: str
    to: Location


class Started(TypedDict, total=False):
    """started.json: either `withdrawn`, or the keeper and what it was given."""

    at: float
    withdrawn: bool
    moving: TrialMove  # it is withdrawn only until the move has ended, one way or the other
    mover: ProcessId  # the agent of the client that moves it
    keeper: ProcessId
    hosts: List[str]
    job_id: Optional[str]
    gpu_ids: Optional[List[int]]
    gpu_uuids: Optional[List[str]]
    leader: Leader
    on_machine: bool  # whether it ran on a cloud machine, which its spec no longer says after a move


class EnvironmentFacts(TypedDict, total=False):
    """The environment that an attempt has come to use."""

    name: Optional[str]  # among `environments`
    python: Optional[str]
    image: str
    tool: str
    built: str  # its folder in the cache
    own_packages: str
    passed_over: str  # why the dependency file that offsite chose was not used


class Progress(TypedDict, total=False):
    """status.json: how far a live attempt has got."""

    state: State
    waits: bool
    message: Optional[str]
    job_id: str
    supervisor: ProcessId
    gpu_total: int
    environment: EnvironmentFacts
    running_at: float
    deadline: Optional[float]
    ending: "End"  # why the job is being ended, before it is signalled
    wandb_run_name: str


class JobStart(TypedDict):
    """What rank 0 decides once every rank is ready: where the job's processes find each other, and how they resume."""

    address: str
    port: int
    checkpoint: Optional[str]


class Given(TypedDict):
    """given.json: what the command was started with, for `exec` and `shell`. No secret is among these."""

    values: Dict[str, str]  # of the placeholders
    meeting: JobStart
    adjusted: Dict[str, Optional[str]]  # the variables that differ from the keeper's own


class End(TypedDict):
    """end.json, and before it outcome.json or a request to stop. records/endings.py has the reasons."""

    state: State
    reason: str
    message: Optional[str]
    exit_code: Optional[int]
    evidence: NotRequired[str]  # parts of the message, so that a line of a log is never taken for the cure
    hint: NotRequired[str]
    next: NotRequired[bool]  # whether another attempt follows, once that is decided
    at: NotRequired[Optional[float]]  # once it is recorded


class Moved(TypedDict):
    """moved.json, which takes an attempt's slot in place of a spec."""

    format: int
    place: Location


class Unarchived(TypedDict):
    """unarchived.json: the bucket lacks the attempt's last copy."""

    message: str
    rotated: Dict[str, str]  # the results that the job deleted, and where they were


class OutputLock(TypedDict):
    """In a fixed output folder: who writes there."""

    run: str  # its folder
    name: str
    launch: str
    machine: str
    uid: int
    user: str


class RunStatus(TypedDict):
    """What is true of a run now. The keys without an underscore are those of --json.

    Of a run whose records cannot be read, `_unreadable` is set, the other keys with an underscore are absent, and
    whatever is unknown is None.
    """

    id: str
    name: str
    project: str
    state: State
    ended: bool
    reason: Optional[str]
    message: Optional[str]
    target: str
    host: str
    hosts: List[str]
    attempt: int
    exit_code: Optional[int]
    gpu_ids: Optional[List[int]]
    gpu_fraction: NotRequired[Optional[float]]  # if it has a share of a card
    job_id: Optional[str]
    command_name: str
    tmux_name: Optional[str]
    wandb_run_name: Optional[str]
    reachable: bool
    created_at: float
    launched_at: float
    started_at: Optional[float]
    ended_at: Optional[float]
    deadline: Optional[float]
    estimated_start: Optional[float]
    last_attempt: int
    work_folder: str
    label: Optional[str]
    settings: Optional[Dict[str, str]]
    is_hold: bool
    hold: Optional[str]  # the name of the hold that it is in
    _takes_runs: NotRequired[bool]  # of a live hold
    tags: NotRequired[List[str]]
    note: NotRequired[Optional[str]]
    _words: NotRequired[List[str]]  # of its command, by which `ps` tells runs apart
    _metric: NotRequired[Optional[List[str]]]  # the name of its `metric`, the last reading, and "max" or "min"
    _launch: str
    _place: Location
    _ranks: List[Location]
    _moved: Optional[Moved]
    _follows: Optional[State]  # how the attempt before it in the same launch ended
    _waits: NotRequired[bool]  # it has yet to be let go after the runs that it needs
    _pool: NotRequired[List[Location]]
    _moving: NotRequired[TrialMove]
    _abandoned: NotRequired[bool]  # by the client that was moving it
    _unreadable: NotRequired[bool]
    _cached: NotRequired[bool]  # as it was last seen, since its host does not answer
    _bucket: NotRequired[str]  # its `archive`, if that is one of the stores that serve every target
    _unarchived: NotRequired[bool]
    _from_bucket: NotRequired[bool]  # read from there, and not from its host
    # From a provider that makes machines.
    zone: NotRequired[str]
    machine_type: NotRequired[str]
    price_per_hour: NotRequired[Optional[float]]
    cost: NotRequired[Optional[float]]
    upload_complete: NotRequired[bool]


class Summary(TypedDict):
    """summary.json: the status of an ended run, which holds until a slot above `top` is taken."""

    format: int
    top: int
    labels: NotRequired[List[str]]  # the changes that it has taken in. Release 0.1 wrote none, and a smaller `view`.
    view: RunStatus
