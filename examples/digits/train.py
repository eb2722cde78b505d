"""A small PyTorch trainer that can be stopped at any step and resumed to the very same weights.

It runs alone or under torchrun, on one node or many. Only rank 0 needs the checkpoint on its disk.
"""

import argparse
import hashlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.tensorboard import SummaryWriter

BATCH_SIZE = 64
TEST_SIZE = 297


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints and log lines")
    parser.add_argument("--step-delay", type=float, default=0, help="seconds to add to a step, like a larger model")
    parser.add_argument("--output", type=Path, default=os.environ.get("OFFSITE_OUTPUT_DIR", "outputs"))
    parser.add_argument("--resume", action="store_true", help="continue from the checkpoint; else it is overwritten")
    return parser.parse_args()


def save(state, path):
    """Rename into place, so that a kill at any moment leaves a whole checkpoint."""
    draft = path.with_suffix(".tmp")
    with draft.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def load(path, rank):
    state = [torch.load(path, map_location="cpu") if rank == 0 else None]
    if dist.is_initialized():
        dist.broadcast_object_list(state)
    return state[0]


def on_any_rank(flag):
    """A signal reaches the ranks at different steps, yet all must stop at the same one."""
    votes = torch.tensor(int(flag))
    if dist.is_initialized():
        dist.all_reduce(votes)
    return bool(votes)


def weights_hash(model):
    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    return hashlib.sha256(weights).hexdigest()[:16]


def train(args, rank, ranks, told_to_stop):
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    print(f"rank {rank} of {ranks} on {os.uname().nodename} ({device})\n", end="", flush=True)
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32, device=device), torch.tensor(labels, device=device)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    checkpoint, step = args.output / "last.pt", 0
    if args.resume:
        state = load(checkpoint, rank)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    network = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    if rank == 0:
        print(f"resumed from step {step}" if args.resume else "starting from step 0", flush=True)
        board = SummaryWriter(args.output / "tensorboard", purge_step=step + 1)

    stopping = False
    while step < args.steps and not stopping:
        step += 1
        # A batch depends only on its step, so there is no sampler state to save.
        batch = torch.randint(TEST_SIZE, len(labels), [BATCH_SIZE], generator=torch.Generator().manual_seed(step))
        share = batch[rank::ranks]
        loss = nn.functional.cross_entropy(network(images[share]), labels[share])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(args.step_delay)
        stopping = on_any_rank(told_to_stop.is_set())
        if rank == 0 and (stopping or step % args.save_every == 0 or step == args.steps):
            accuracy = (model(images[:TEST_SIZE]).argmax(1) == labels[:TEST_SIZE]).float().mean().item()
            board.add_scalar("loss", loss.item(), step)
            board.add_scalar("accuracy", accuracy, step)
            board.flush()
            save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, checkpoint)
            print(f"step {step} loss={loss.item():.4f} accuracy={accuracy:.4f}", flush=True)

    finished = step >= args.steps
    if rank == 0:
        board.close()
        print(f"final weights {weights_hash(model)}" if finished else f"stopped at step {step}", flush=True)
    on_any_rank(True)  # A rank that left early could have rank 0 killed before it has saved.
    return finished


def main():
    args = parse_args()
    told_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())
    torch.set_num_threads(1)  # The order of sums, and so the last bits of the weights, depends on the thread count.
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")
    finished = train(args, rank, ranks, told_to_stop)
    if ranks > 1:
        dist.destroy_process_group()
    sys.exit(0 if finished else 128 + signal.SIGTERM)


if __name__ == "__main__":
    main()
