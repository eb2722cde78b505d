"""The variables that ask frameworks to stay within a run's share of a GPU's memory."""

import os
from typing import Dict, Mapping

from offsite.shared import shares
from offsite.shared.schema import Spec

# Names for one setting. JAX refuses both of its own together, and PyTorch heeds only one.
_OTHER_NAMES = {
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "XLA_CLIENT_MEM_FRACTION",
    "PYTORCH_ALLOC_CONF": "PYTORCH_CUDA_ALLOC_CONF",
}


def share_variables(spec: Spec, own: Mapping[str, str]) -> Dict[str, str]:
    """What the user has set stands, in `own` or on the host."""
    fraction = shares.fraction_of(spec["gpus"])
    if not fraction:
        return {}
    limits = {
        "XLA_PYTHON_CLIENT_MEM_FRACTION": str(fraction),
        # Each process also needs memory outside its limit, so shares that took all of theirs at once would not fit.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # TensorFlow has no variable for a limit
        "CUPY_GPU_MEMORY_LIMIT": f"{shares.parts_of(fraction) * 100 // shares.WHOLE}%",
        # Not PYTORCH_CUDA_ALLOC_CONF, in which versions before 2.10 refuse this option.
        "PYTORCH_ALLOC_CONF": f"per_process_memory_fraction:{fraction}",
    }
    given = {**os.environ, **own}
    # These run later. offsite's variables would replace those of `activate`, and clash with another name.
    scripts, activate = str([spec["command"], spec["script_text"]]), str(spec["job"]["activate"])
    replaced = [name for name, other in _OTHER_NAMES.items() if other in given or other in scripts + activate]
    replaced += [name for name in limits if name in activate]
    kept = {name: given.get(name, value) for name, value in limits.items() if name not in replaced}
    return {**kept, shares.VARIABLE: str(fraction)}
