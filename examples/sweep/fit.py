"""Fit a cubic to noisy samples of a sine by gradient descent, and write result.json.

It computes on the task's GPU where PyTorch can reach one, and in plain Python elsewhere.
"""

import json
import math
import os
import random
import sys

STEPS = 300
POWERS = range(4)


def fit_with_torch(torch, rows, targets, rate):
    rows, targets = torch.tensor(rows, device="cuda"), torch.tensor(targets, device="cuda")
    weights = torch.zeros(len(POWERS), device="cuda")
    for _ in range(STEPS):
        errors = rows @ weights - targets
        weights -= rate * 2 * (errors @ rows) / len(rows)
    return errors.square().mean().item()


def fit_plainly(rows, targets, rate):
    weights = [0.0 for _ in POWERS]
    for _ in range(STEPS):
        errors = [
            sum(weights[p] * row[p] for p in POWERS) - targets[i] for i, row in enumerate(rows)
        ]
        for p in POWERS:
            weights[p] -= rate * 2 * sum(e * rows[i][p] for i, e in enumerate(errors)) / len(rows)
    return sum(error * error for error in errors) / len(rows)


def torch_with_gpu():
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


def main(rate):
    noise = random.Random(0)
    xs = [step / 50 - 1 for step in range(101)]
    rows = [[x**power for power in POWERS] for x in xs]
    targets = [math.sin(3 * x) + noise.gauss(0, 0.05) for x in xs]
    torch = torch_with_gpu()
    loss = fit_with_torch(torch, rows, targets, rate) if torch else fit_plainly(rows, targets, rate)
    device = torch.cuda.get_device_name() if torch else "the CPU"
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES")
    print(f"lr {rate:<5} loss {loss:.4f}  holding GPU {gpu}, computed on {device}")
    with open("result.json", "w") as file:
        json.dump({"lr": rate, "loss": loss, "device": device}, file, indent=2)


if __name__ == "__main__":
    main(float(sys.argv[1]))
