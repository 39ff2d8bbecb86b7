"""Train on every GPU that torchrun is given, and go on from the last checkpoint after any stop."""

import argparse
import hashlib
import json
import os
import signal
import threading
import time

stop = threading.Event()
# Before the slow imports, so that an early signal is not the end.
signal.signal(signal.SIGTERM, lambda *_: stop.set())

import spirals  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

# Imported any later, this keeps the process group alive, and its threads may abort the exit.
import torch.distributed.nn  # noqa: E402

CHECKPOINT = "checkpoint.pt"


def save(state, path):
    """Replace the file whole, so that a kill leaves the last one intact."""
    torch.save(state, f"{path}.new")
    os.replace(f"{path}.new", path)


def must_stop(device):
    """Whether any rank has had the signal. All must leave the loop at the same step."""
    told = torch.tensor(int(stop.is_set()), device=device)
    dist.all_reduce(told)
    return bool(told)


def train(options, device):
    rank = dist.get_rank()
    points, labels = (each.to(device) for each in spirals.read_points("dataset/points.csv"))
    torch.manual_seed(0)
    model = spirals.network().to(device)
    optimizer = torch.optim.Adam(model.parameters(), options.lr)
    step = 0
    if os.path.exists(CHECKPOINT):
        state = torch.load(CHECKPOINT, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    shared = torch.nn.parallel.DistributedDataParallel(model)
    if rank == 0:
        print(f"from step {step} on {dist.get_world_size()} x {device.type}")

    while step < options.steps:
        # The batch and the dropout depend on the step alone, so a stop changes nothing.
        torch.manual_seed(step * dist.get_world_size() + rank)
        batch = torch.randint(len(points), (64,))
        loss = torch.nn.functional.cross_entropy(shared(points[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        time.sleep(options.pause)

        is_stopping = must_stop(device)
        if rank == 0 and (is_stopping or step % options.save_every == 0):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save(state | {"step": step}, CHECKPOINT)
            with open("metrics.jsonl", "a") as metrics:
                print(json.dumps({"step": step, "loss": loss.item()}), file=metrics)
            print(f"saved step {step}, loss {loss.item():.3f}")
        if is_stopping:
            return

    if rank == 0:
        save(model.state_dict(), "weights.pt")
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
        right = (model.eval()(points).argmax(1) == labels).float().mean()
        print(f"{right:.0%} right, weights {hashlib.sha256(weights.numpy()).hexdigest()[:16]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--save-every", type=int, default=200, metavar="STEPS")
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step")
    options = parser.parse_args()

    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    train(options, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
