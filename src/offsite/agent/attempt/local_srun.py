"""An `srun` for a job on one machine without Slurm, so that a script which starts its trainer that way runs there."""

import hashlib
import os
from typing import Dict, List

from offsite.shared import files, nvidia, paths
from offsite.shared.schema import IN_HOLD, NO_SCHEDULER, Spec

_SRUN = r"""#!/bin/sh
# offsite's srun, for a machine without Slurm: it starts the step's tasks here.
refuse() {
    echo "offsite: there is no Slurm here, so srun cannot do $1. Remove it, or use a cluster." >&2
    # The script would carry on without this step, and succeed. Scripts trap the usual signals, but not this one.
    [ "${OFFSITE_SCRIPT_PID:-$$}" = $$ ] || kill -s ALRM "$OFFSITE_SCRIPT_PID"
    exit 2
}
[ "$OFFSITE_NODES" = 1 ] || refuse "several nodes"
tasks=${SLURM_NTASKS:-1} shared= strict=0
while :; do
    case $1 in
    --) shift; break ;;
    -[nNcGtwWJpAmoe] | --ntasks | --ntasks-per-node | --nodes | --cpus-per-task | --time | --mem | --mem-per-cpu | \
    --mpi | --[cg]pu[-_]bind | --hint | --wait | --nodelist | --jobid | --job-name | --partition | --account | \
    --distribution | --output | --error | --export | --gres | --gpus | --gpus-per-node | --gpus-per-task)
        option=$1 value=$2; shift ;;
    --*=*) option=${1%%=*} value=${1#*=} ;;
    -[nNcGtwWJpAmoeK]*) value=${1#-?}; option=${1%"$value"} ;;
    -*) option=$1 value= ;;
    *) break ;;
    esac
    shift
    case $option=$value in
    -n=* | --ntasks=* | --ntasks-per-node=*) tasks=$value ;;
    --gres=gpu:* | -G=* | --gpus=* | --gpus-per-node=*)
        [ "${value##*:}" = "$OFFSITE_GPUS" ] || refuse "$option=$value" ;;
    --gpus-per-task=*) shared=$value ;;
    -[oe]=* | --output=* | --error=*) echo "offsite: $value is not written. The step's output follows here." >&2 ;;
    -K=* | --kill-on-bad-exit=*) strict=${value:-1} ;;
    -N=1 | --nodes=1 | --export=ALL | --gpu-bind=none | --gpu-bind=closest) ;;
    -[ctulvQwWJpAm]=* | --cpus-per-task=* | --time=* | --mem=* | --mem-per-cpu=* | --mpi=* | --cpu[-_]bind=*) ;;
    --hint=* | --wait=* | --nodelist=* | --jobid=* | --job-name=* | --partition=* | --account=* | --distribution=*) ;;
    --unbuffered= | --label= | --verbose= | --quiet= | --overlap= | --exclusive= | --exact=) ;;
    *) refuse "$option${value:+=$value}" ;;
    esac
done
# Steps that run side by side with a part of the GPUs each would all get the first.
[ -z "$shared" ] || [ $((${shared##*:} * tasks)) = "$OFFSITE_GPUS" ] || refuse "--gpus-per-task=$shared"
shared=${shared:-$SLURM_GPUS_PER_TASK}
export SLURM_NTASKS="$tasks" SLURM_NPROCS="$tasks" SLURM_STEP_NUM_TASKS="$tasks" SLURM_STEP_NUM_NODES=1
export SLURM_STEP_NODELIST="$(uname -n)" SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0
[ "$tasks" = 1 ] && exec "$@"
task=0 started= each=${shared#*:} all=${@MASK@:-$(seq -s, 0 63)}
while [ "$task" -lt "$tasks" ]; do
    cards=$((task * ${each:-0} + 1))-$((task * ${each:-0} + ${each:-0}))
    [ -z "$each" ] || export @MASK@="$(echo "$all," | cut -d, -f"$cards")"
    SLURM_PROCID=$task SLURM_LOCALID=$task "$@" &
    started="$started $!" task=$((task + 1))
done
worst=0
while [ -n "$started" ]; do
    running=
    for pid in $started; do
        if [ "$strict" != 0 ] && kill -0 "$pid" 2>/dev/null; then running="$running $pid"; continue; fi
        wait "$pid"
        status=$?
        [ "$status" -le "$worst" ] || worst=$status
    done
    [ "$worst" = 0 ] || [ -z "$running" ] || { kill $running; wait; break; }
    started=$running
    [ -z "$started" ] || sleep 1
done
exit "$worst"
""".replace("@MASK@", nvidia.MASK)
# Scripts ask it for the name of their first node.
_SCONTROL = """#!/bin/sh
case "$1 $2" in "show hostname"*) exec uname -n ;; esac
echo "offsite: there is no Slurm here, so scontrol cannot do $1." >&2
exit 2
"""


def is_under_slurm(spec: Spec) -> bool:
    return spec["scheduler"] not in (NO_SCHEDULER, IN_HOLD) and "SLURM_JOB_ID" in os.environ


def with_srun(spec: Spec, words: List[str]) -> List[str]:
    """A batch script is kept from a real srun, which would queue a job. In a hold, it would take all of the GPUs."""
    if is_under_slurm(spec):
        return words
    path = "$0:$PATH" if spec["script"] or spec["scheduler"] == IN_HOLD else "$PATH:$0"
    folder = shared_folder(spec, {"srun": _SRUN, "scontrol": _SCONTROL})
    return ["bash", "-c", f'OFFSITE_SCRIPT_PID=$$ PATH={path} exec "$@"', folder, *words]


def shared_folder(spec: Spec, texts: Dict[str, str]) -> str:
    """Has these files, also for a container. It is named by their content, so that the project's runs share it."""
    version = hashlib.sha256(files.json_bytes(sorted(texts.items()))).hexdigest()[:12]
    folder = os.path.join(paths.container_home(spec["scratch"], spec["project"]), ".batch", version)
    files.make_private_folder(folder)
    for name, text in texts.items():
        path = os.path.join(folder, name)
        if not os.access(path, os.X_OK):
            files.replace_program(path, text)
    return folder
