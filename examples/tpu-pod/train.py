"""Data-parallel linear regression with one JAX process on each worker."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental.multihost_utils import process_allgather
from tensorboard.summary import Writer

STEPS = 20

if os.environ.get("JAX_PLATFORMS") == "cpu":
    # On a TPU, JAX finds the other workers by itself.
    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(address, int(os.environ["OFFSITE_NODES"]), int(os.environ["OFFSITE_NODE_RANK"]))
else:
    jax.distributed.initialize()

output = Path(os.environ["OFFSITE_OUTPUT_DIR"])
output.mkdir(exist_ok=True)
events = Writer(str(output / "tensorboard"))

# Each process has data of its own slope, so the right weight, their mean, needs all of them.
x = jnp.linspace(-1.0, 1.0, 64)
y = (1.0 + jax.process_index()) * x
loss_and_gradient = jax.jit(jax.value_and_grad(lambda w: jnp.mean((w * x - y) ** 2)))

weight = 0.0
for step in range(STEPS):
    loss, gradient = loss_and_gradient(weight)
    weight -= float(process_allgather(gradient).mean())
    events.add_scalar("loss", float(loss), step)

events.close()
(output / "weight.txt").write_text(f"{weight:.3f}\n")
tracker = "on" if os.environ.get("WANDB_API_KEY") else "off"
print(f"process {jax.process_index()} of {jax.process_count()}: weight {weight:.3f}, tracker {tracker}")
