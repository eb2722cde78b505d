"""The one loader of specs. It fills in the keys that the release which wrote a spec did not have."""

from typing import Any, Dict, Mapping, TypeVar, cast

from offsite.shared.schema import EnvironmentKeys, InputCopy, JobKeys, LaunchFields, Spec

Fields = TypeVar("Fields", bound=LaunchFields)

ENVIRONMENT: Dict[str, Any] = {
    **dict.fromkeys(EnvironmentKeys.__annotations__),
    **{
        key: [] for key in ("modules", "activate", "extras", "pip_args", "setup", "prepare", "mounts", "container_args")
    },
    "build_args": {},
}
JOB: Dict[str, Any] = {
    **dict.fromkeys(JobKeys.__annotations__),
    **ENVIRONMENT,
    **{key: [] for key in ("secrets", "env_file", "data", "gpu_ids", "scale_with_gpus", "results", "scheduler_args")},
    **{key: [] for key in ("needs", "tags", "retry_on", "mean_over")},
    **{key: {} for key in ("vars", "env", "hints", "environments", "inputs")},
    **dict.fromkeys(("tmux", "force", "spot", "keep", "early_stop"), False),
    "early_stop_after": 3,
    "early_stop_factor": 3.0,
    "nodes": 1,
    "attempts": 1,
    "idle": 1800.0,
    "pull": True,
}
TARGET: Dict[str, Any] = {
    **dict.fromkeys(("scratch", "archive", "s3_endpoint", "machine_class", "hold")),
    "runs_images": False,
    "timeout": 10.0,
    "gpu_busy_percent": 10.0,
    "defaults": {},
}
SPEC: Dict[str, Any] = {
    **dict.fromkeys(("label", "settings", "leader_folder", "ran_at", "default_index", "original")),
    "needs": [],
    "pool": [],
    "inputs": {},
    "calls_srun": False,
    "resumed": False,
    "excerpts": {},
    "nest": "",
    "guessed_requirements": False,
}


def load_spec(stored: Mapping[str, Any]) -> Spec:
    """Raises KeyError or TypeError for what is no spec. The defaults are shared, so nothing may change them."""
    job = {**JOB, **stored["job"]}
    job["environments"] = {name: {**ENVIRONMENT, **keys} for name, keys in job["environments"].items()}
    return cast(Spec, {**SPEC, **stored, "job": job, "target": {**TARGET, **stored["target"]}})


def with_inputs(spec: Fields, copies: Mapping[str, InputCopy]) -> Fields:
    """An input that has been copied to the host is data like any other."""
    inputs, data = dict(spec["inputs"]), dict(spec["data"])
    for path, copy in copies.items():
        inputs[path] = {**inputs[path], "match": copy["match"], "checksum": copy["checksum"], "size": copy["size"]}
        data[path] = copy["location"]
    return cast(Fields, {**spec, "inputs": inputs, "data": data})
