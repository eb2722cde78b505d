"""The container tools. A new one is a class and a line in ENGINES."""

import abc
import os
import re
import shlex
import tempfile
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple, Type

from offsite.agent.environments.builder import BuildRequest, EnvironmentBuilder, NotBuilt, Unavailable, require
from offsite.agent.environments.cache import BuildRecord, CacheEntry
from offsite.agent.runs.cloud_machine import cloud_machine
from offsite.agent.schedulers import scheduler_of
from offsite.shared import files, host, nvidia, paths, rented
from offsite.shared.commands.scheduler_options import one_task_on
from offsite.shared.dependencies.manifests import image_inputs
from offsite.shared.errors import OffsiteError
from offsite.shared.schema import JobKeys, TargetKeys
from offsite.shared.tools import Reply, try_tool
from offsite.shared.tree.entries import hash_inputs

TIMEOUT = 60


class ContainerSpec(NamedTuple):
    image: str
    name: str
    label: str  # shared by the containers of an attempt
    mounts: List[str]  # SOURCE:TARGET, and perhaps :OPTIONS
    words: List[str]
    terminal: bool


def gpus_of(builder: EnvironmentBuilder) -> List[str]:
    """The job's GPUs by UUID, since a job's index 0 need not be the host's; or "all"."""
    context, mask = builder.context, builder.inherited.get(nvidia.MASK)
    if not context:
        return []
    if context.gpu_uuids is not None:
        return context.gpu_uuids
    if mask is not None:
        return [name for name in mask.split(",") if re.match(r"\d|GPU-|MIG-", name)]
    # A batch job without a mask was given no GPUs.
    return ["all"] if os.path.exists(nvidia.DEVICE_FILE) and not scheduler_of(builder.spec).is_on_cluster else []


def _has_option(words: Sequence[str], *names: str) -> bool:
    return any(word.partition("=")[0] in names for word in words)


class Engine(abc.ABC):
    name = ""
    programs: Tuple[str, ...] = ()
    splits_on_commas = True
    own_variables: Sequence[str] = ()  # those that the tool sets in the container, and that would mislead the job

    def __init__(self, tool: List[str]) -> None:
        self.tool = tool

    @abc.abstractmethod
    def obstacle(self, builder: EnvironmentBuilder, image: str) -> Optional[str]:
        """Why the installed tool cannot run the image. That of a Dockerfile has no name yet."""

    @abc.abstractmethod
    def obtain_image(self, builder: EnvironmentBuilder, image: str) -> Tuple[str, object]:
        """What to run, and what tells this image from another of the same name."""

    @abc.abstractmethod
    def run_words(self, builder: EnvironmentBuilder, container: ContainerSpec) -> List[str]: ...

    def gpu_variables(self, builder: EnvironmentBuilder) -> Dict[str, str]:
        """By default the container sees what the job sees, and keeps its mask."""
        return {name: value for name, value in builder.inherited.items() if re.match(nvidia.DEVICE_VARIABLES, name)}

    def tool_variables(self, builder: EnvironmentBuilder) -> Dict[str, str]:
        """What the tool itself is started with, over the host's variables."""
        return {}

    def first_process(self, name: str) -> Optional[int]:
        """The host's id for process 1 of a running container."""
        return None

    def join_words(self, name: str, words: List[str], terminal: bool) -> Optional[List[str]]:
        """Words that run in a container that is running. None if there is none to join."""
        return None

    def remove_containers(self, label: str) -> Optional[str]:
        """Returns why it failed. By default a container is only processes, which end with the attempt."""
        return None

    def _ask(self, *words: str) -> Reply:
        return try_tool([*self.tool, *words], TIMEOUT, cwd="/")


class Docker(Engine):
    name = "docker"
    programs = ("docker",)
    splits_on_commas = False
    _rootless = False
    _run_options: Tuple[str, ...] = ()

    def obstacle(self, builder: EnvironmentBuilder, image: str) -> Optional[str]:
        if _is_file(image):
            return "it cannot run an image that is a file"
        reply = self._ask("images", "--quiet", "--filter=label=offsite")
        reply = reply if reply.status else self._ask_security()
        self._rootless = "rootless" in reply.stdout
        return (reply.words.splitlines() or ["it failed"])[0] if reply.status else None

    def _ask_security(self) -> Reply:
        """Fails if `docker` is only another name for Podman, which needs other options."""
        return self._ask("info", "--format", "{{.SecurityOptions}}")

    def _identity(self, image: str) -> Optional[str]:
        reply = self._ask("image", "inspect", "--format", "{{.Id}}", "--", image)
        return None if reply.status else reply.stdout.strip()

    def obtain_image(self, builder: EnvironmentBuilder, image: str) -> Tuple[str, object]:
        image = re.sub("^docker://", "", image) or self._build(builder)
        identity = self._identity(image)
        if identity is None or builder.fresh:
            self._require_node(builder, image)
            hint = self._log_in(builder)
            pulled = None if image.startswith("localhost/") else builder.run([*self.tool, "pull", "--", image])
            identity = self._identity(image)
            if identity is None:
                raise no_image(image, pulled.stderr if pulled else "", hint)
        return image, identity

    def _log_in(self, builder: EnvironmentBuilder) -> str:
        """On a cloud machine, just before a pull or a build, since a token is brief. Returns a hint for a failure."""
        machine, keys = cloud_machine(builder.spec["target"]), builder.keys
        if not machine:
            return ""
        dockerfile = "" if keys["image"] else builder.project.text(keys["dockerfile"] or "", "`dockerfile`")
        registries = machine.registries(keys["image"], dockerfile, keys["build_args"])
        for registry in registries:
            failure = machine.log_in(registry, self.tool, builder.env)
            if failure:  # a public image comes even so
                builder.say(f"The machine could not log in to {registry}: {failure}")
        return machine.image_hint(registries)

    @staticmethod
    def _require_node(builder: EnvironmentBuilder, what: str) -> None:
        """An engine's images stay on its own host, so there is no use in making them before the launch."""
        if not (builder.context and builder.request.may_build):
            raise NotBuilt(f"This host does not have {what}.", "", "`offsite env build` gets it.", "not_built")

    def _build(self, builder: EnvironmentBuilder) -> str:
        path, arguments = builder.keys["dockerfile"] or "", builder.keys["build_args"]
        key = hash_inputs(image_inputs(builder.project, path), arguments)
        tag = "localhost/offsite:" + key

        def make(folder: str) -> BuildRecord:
            self._require_node(builder, "an image of " + path)
            self._log_in(builder)
            code = builder.project.checkout(folder)
            # Before version 23, `docker build` is the old builder even beside buildx. A user's own host has its way.
            by_buildx = cloud_machine(builder.spec["target"]) and not self._ask("buildx", "version").status
            words = [*self.tool, *(["buildx"] if by_buildx else []), "build", "--network=host", "--force-rm"]
            words += ["--tag", tag, "--file", os.path.join(code, path)]
            words += ["--no-cache"] if builder.fresh else []
            words += ["--build-arg={}={}".format(*item) for item in arguments.items()]
            reply = builder.run([*words, code])
            require(reply, f"The image of {path} did not build.", "Correct the step that the lines above name.")
            files.remove_tree(os.path.join(folder, "code"))
            return {"machine": host.machine(), "removal": [*self.tool, "rmi", tag]}

        entry = CacheEntry(builder.spec["scratch"], f"image-{key}-{hash_inputs(host.machine(), self.name)[:6]}")
        builder.obtain(entry, "an image of " + path, make, lambda: self._identity(tag) is not None)
        return tag

    def run_words(self, builder: EnvironmentBuilder, container: ContainerSpec) -> List[str]:
        own = builder.keys["container_args"]
        words = [*self.tool, "run", *self._run_options, "--rm", "--interactive", "--pull=never"]
        words += ["--entrypoint=" + container.words[0], "--name=" + container.name]
        words += ["--label=offsite=" + container.label, *(["--tty"] if container.terminal else [])]
        words += [] if _has_option(own, "--network", "--net", "-p", "--publish") else ["--network=host"]
        # Data loaders pass batches through /dev/shm, which is otherwise 64 MB. A Linux host allows half its memory.
        half_of_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        words += [] if _has_option(own, "--ipc", "--shm-size") else [f"--shm-size={half_of_memory}"]
        words += [] if _has_option(own, "--user", "-u", "--userns") else self._user_options()
        words += [] if _has_option(own, "--gpus") else self._gpu_options(gpus_of(builder))
        words += [] if _has_option(own, "--cpuset-cpus") else self._cpu_options()
        words += [f"--volume={mount}" for mount in container.mounts]
        return [*words, *own, "--", container.image, *container.words[1:]]

    def _user_options(self) -> List[str]:
        if self._rootless:
            return ["--user=0:0"]  # who is the user, seen from outside
        return [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={gid}" for gid in os.getgroups())]

    def _gpu_options(self, gpus: List[str]) -> List[str]:
        if not gpus:
            return [f"--env={nvidia.RUNTIME_DEVICES}=void"]  # GPU images ask for all, which a default runtime grants
        return ["--gpus", "all" if gpus == ["all"] else '"device={}"'.format(",".join(gpus))]

    def _cpu_options(self) -> List[str]:
        """The daemon's children do not inherit this process's CPUs."""
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") and not self._rootless else None
        return ["--cpuset-cpus=" + ",".join(map(str, sorted(cpus)))] if cpus and len(cpus) != os.cpu_count() else []

    def gpu_variables(self, builder: EnvironmentBuilder) -> Dict[str, str]:
        """The container has only the job's GPUs, numbered from 0, so the host's mask would hide them."""
        gpus = gpus_of(builder)
        if gpus == ["all"] or _has_option(builder.keys["container_args"], "--gpus"):
            return {}
        if gpus and _has_option(builder.keys["container_args"], "--privileged"):
            return {nvidia.MASK: ",".join(gpus)}  # it sees every device
        return {nvidia.MASK: ",".join(map(str, range(len(gpus))))}

    def first_process(self, name: str) -> Optional[int]:
        pid = self._ask("container", "inspect", "--format", "{{.State.Pid}}", name).stdout.strip()
        return int(pid) if pid.isdigit() and int(pid) else None

    def join_words(self, name: str, words: List[str], terminal: bool) -> Optional[List[str]]:
        if not self.first_process(name):
            return None
        return [*self.tool, "exec", "--interactive", *(["--tty"] if terminal else []), name, *words]

    def remove_containers(self, label: str) -> Optional[str]:
        for _ in range(5):
            # `rm` also fails for a container that is already on its way out, so only the list counts.
            listed = self._ask("ps", "--all", "--quiet", "--filter=label=offsite=" + label)
            if listed.status or not listed.stdout.strip():
                return listed.words if listed.status else None
            removed = self._ask("rm", "--force", *listed.stdout.split())
        return removed.words


class Podman(Docker):
    name = "podman"
    programs = ("podman",)
    _run_options = ("--stop-timeout=0",)  # or `rm --force` waits 10 s; its --time is new in 4.0

    def obstacle(self, builder: EnvironmentBuilder, image: str) -> Optional[str]:
        gpus = [] if _has_option(builder.keys["container_args"], "--gpus") else gpus_of(builder)
        return super().obstacle(builder, image) or (self._gpu_obstacle(gpus) if gpus else None)

    def _gpu_obstacle(self, gpus: List[str]) -> Optional[str]:
        version = re.search(r"(\d+)\.(\d+)[\d.]*", self._ask("--version").stdout)
        if version and (int(version.group(1)), int(version.group(2))) < (4, 1):
            return f"version {version.group()} cannot give a container GPUs, which takes 4.1"
        # Only Podman knows whether it can read the host's CDI files. It looks before it finds the container empty.
        with tempfile.TemporaryDirectory() as empty:
            options = ["--rm", "--network=host", *self._gpu_options(gpus), "--rootfs", empty]
            said = self._ask("run", *options, "/none").stderr
        complaint = next((line for line in said.splitlines()[::-1] if nvidia.CDI_KIND in line), None)
        return complaint and f"it cannot give a container GPUs (see `{nvidia.CDI_LISTING}`): {complaint}"

    def _ask_security(self) -> Reply:
        return Reply(0, "", "")

    def _user_options(self) -> List[str]:
        user = f"--user={os.getuid()}:{os.getgid()}"
        mapped = ["--userns=keep-id"] if os.getuid() and len(self.tool) == 1 else []
        return [user, *mapped, "--security-opt=label=disable"]  # SELinux would refuse the mounts and the GPUs

    def _gpu_options(self, gpus: List[str]) -> List[str]:
        return [f"--device={nvidia.CDI_KIND}={gpu}" for gpu in gpus] or super()._gpu_options(gpus)

    def _cpu_options(self) -> List[str]:
        return []  # its containers are its own children


class Apptainer(Engine):
    name = "apptainer"
    programs = ("apptainer", "singularity")

    def obstacle(self, builder: EnvironmentBuilder, image: str) -> Optional[str]:
        return None if image else "it cannot build a Dockerfile"

    def obtain_image(self, builder: EnvironmentBuilder, image: str) -> Tuple[str, object]:
        if _is_file(image):
            return _image_file(builder, image)
        if image.startswith("localhost/"):
            raise no_image(image, "only Docker or Podman can have it")

        def make(folder: str) -> BuildRecord:
            source = image if re.match(r"[\w-]+://|(docker|oci)-archive:", image) else "docker://" + image
            # /tmp is often small.
            env = {name: builder.env.get(name, folder) for name in ("APPTAINER_TMPDIR", "SINGULARITY_TMPDIR")}
            reply = builder.run([*self.tool, "pull", os.path.join(folder, "image.sif"), source], "/", False, **env)
            if reply.status:
                raise no_image(image, reply.stderr)
            return {}

        entry = CacheEntry(builder.spec["scratch"], "image-" + hash_inputs(image, os.uname().machine))
        path = os.path.join(builder.obtain(entry, "a copy of " + image, make)["folder"], "image.sif")
        return path, path

    def run_words(self, builder: EnvironmentBuilder, container: ContainerSpec) -> List[str]:
        # Packages in the home folder's .local would shadow the image's.
        words = [*self.tool, "exec", "--cleanenv", "--no-home", "--pwd=/", *(["--nv"] if gpus_of(builder) else [])]
        words += [f"--bind={mount}" for mount in container.mounts]
        return [*words, *builder.keys["container_args"], container.image, *container.words]


class Pyxis(Engine):
    name = "pyxis"
    programs = ("srun",)
    _STEP = "NTASKS NTASKS_PER_NODE TASKS_PER_NODE NPROCS PROCID LOCALID NODEID GTIDS STEP_ID STEPID STEP_NODELIST"
    # With them Lightning takes itself for one of srun's tasks. A hook of enroot's adds the last three.
    own_variables = (*("SLURM_" + name for name in _STEP.split()), "RANK", "LOCAL_RANK", "WORLD_SIZE")

    def obstacle(self, builder: EnvironmentBuilder, image: str) -> Optional[str]:
        if "--container-image" not in self._ask("--help").stdout:
            return "srun has no --container-image"
        if not image or image.endswith(".sif"):
            return "it takes an image from a registry, or a squashfs file"
        return None if "SLURM_JOB_ID" in builder.env or not builder.context else "the run is not a Slurm job"

    def obtain_image(self, builder: EnvironmentBuilder, image: str) -> Tuple[str, object]:
        if not builder.context:
            raise NotBuilt("pyxis starts containers only in a job.")
        if _is_file(image):
            return _image_file(builder, image)
        # Older enroot reaches Docker Hub only if no registry is named.
        image = re.sub(r"^(docker://)?((index\.)?docker\.io[/#])?", "", image)
        image = re.sub(r"^([^/#]*[.:][^/#]*)/", r"\1#", image)
        return image, image

    def run_words(self, builder: EnvironmentBuilder, container: ContainerSpec) -> List[str]:
        assert builder.context
        given = builder.inherited
        step = one_task_on(given.get("SLURMD_NODENAME", host.hostname()), builder.context.attempt.spec)[1:]
        words = [*self.tool, *step, "--unbuffered", *(["--pty"] if container.terminal else [])]
        words += ["--cpus-per-task=" + given["SLURM_CPUS_ON_NODE"]] if "SLURM_CPUS_ON_NODE" in given else []
        # With a name, the image is imported once for all the steps of the job.
        words += ["--container-image=" + container.image, "--container-name=" + container.label]
        words += ["--no-container-mount-home", "--container-mounts=" + ",".join(container.mounts)]
        return [*words, *builder.keys["container_args"], *container.words]

    def tool_variables(self, builder: EnvironmentBuilder) -> Dict[str, str]:
        """enroot adds the driver only if these ask for it, and only NVIDIA's own images set them."""
        wanted = {
            nvidia.RUNTIME_DEVICES: "all" if gpus_of(builder) else "void",  # the job's mask narrows them
            **nvidia.RUNTIME_CAPABILITIES,
        }
        return {name: builder.request.variables.get(name, value) for name, value in wanted.items()}

    def remove_containers(self, label: str) -> Optional[str]:
        """pyxis keeps a container that has a name, unless the site has its epilog remove it under another."""
        # It ignores the folders that a user has chosen for enroot, which would then look in the wrong place.
        env = {name: value for name, value in os.environ.items() if not re.fullmatch(r"ENROOT_\w+_PATH", name)}
        reply = try_tool(["enroot", "remove", "-f", "pyxis_" + label], 10 * TIMEOUT, env, "/")
        return reply.words if reply.status and "No such file" not in reply.words else None


ENGINES: Dict[str, Type[Engine]] = {engine.name: engine for engine in (Docker, Podman, Apptainer, Pyxis)}


def _is_file(image: str) -> bool:
    return image.startswith(("/", "~", "$", ".")) or image.endswith((".sif", ".simg", ".sqsh"))


def _image_file(builder: EnvironmentBuilder, image: str) -> Tuple[str, object]:
    path = builder.locate(image)
    if not os.path.exists(path):
        raise no_image(image, "there is no " + path)
    real = os.path.realpath(path)
    return real, [real, os.stat(real).st_mtime]


def no_image(image: str, evidence: str, hint: str = "") -> OffsiteError:
    hint = hint or "Check its name, log in to its registry on the host, or build it with `dockerfile`."
    return Unavailable(f"The image {image} is not on this host, and could not be fetched.", evidence, hint, "no_image")


def _candidates(asked: Optional[str]) -> List[Tuple[Type[Engine], List[str]]]:
    every = [(engine, [program]) for engine in ENGINES.values() for program in engine.programs]
    if not asked:
        return every
    words = shlex.split(asked)
    if words[0] == "sudo":
        words.insert(1, "-n")  # nobody is there to type a password
    for engine, (program,) in every:
        if os.path.basename(words[-1]) in (program, engine.name):
            return [(engine, [*words[:-1], words[-1] if "/" in words[-1] else program])]
    hint = 'Choose from {}, or "sudo docker".'.format(", ".join(ENGINES))
    raise OffsiteError("`container_tool` names no tool that offsite knows.", asked, hint, "no_container_tool")


def engine_for(job: JobKeys, target: TargetKeys, scratch: str) -> Engine:
    """Before there is a run."""
    spec = {"job": job, "target": target, "scratch": scratch}  # all that the choice of a tool reads
    order = BuildRequest(spec, None, dict(os.environ), {}, [], lambda _: None, "", False)  # type: ignore[arg-type]
    return choose_engine(EnvironmentBuilder(order, job))


def choose_engine(builder: EnvironmentBuilder) -> Engine:
    reasons = []
    for kind, words in _candidates(builder.keys["container_tool"]):
        program = builder.find(paths.expand(words[0]) if "/" in words[0] else words[0])
        engine = kind([program or "", *words[1:]])
        obstacle = engine.obstacle(builder, builder.keys["image"] or "") if program else "not installed"
        if not obstacle:
            return engine
        reasons.append("{}: {}".format(" ".join(words), obstacle))
    if rented.container():
        from offsite.shared.rented.advice import no_containers_inside

        raise Unavailable(*no_containers_inside("\n".join(reasons)), "no_container_tool")
    hint = (
        'Load one with `modules`, set container_tool = "sudo docker", or list a venv as a fallback in `environments`.'
    )
    raise Unavailable("No container tool works on this host.", "\n".join(reasons), hint, "no_container_tool")
