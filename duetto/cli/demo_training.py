"""The demo's job: python -m duetto.cli.demo_training PROGRAM SEED STEPS

It trains a small network, and can be stopped and resumed. Its GPU is emulated: after each step it sleeps for as long
as its program would take on its node's GPU model.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from duetto import job

SPEEDS = {
    "vision": {"a100": 1.0, "v100": 0.5, "t4": 0.2},
    "language": {"a100": 1.0, "v100": 0.6, "t4": 0.4},
    "recommender": {"a100": 1.0, "v100": 0.9, "t4": 0.8},
}
"""What the scheduler has to find out."""

STEP_SECONDS = 0.05  # at speed 1

Weights = NDArray[np.float64]


def first_weights(seed: int) -> Weights:
    """The last row is the output layer, and the others are the hidden layer."""
    return np.random.default_rng(seed).normal(0, 0.3, (9, 32))


def train_step(weights: Weights, seed: int, step: int) -> None:
    """One step of gradient descent, on a batch that depends only on the seed and the step."""
    inputs = np.random.default_rng([seed, step]).normal(size=(64, 8))
    hidden = np.tanh(inputs @ weights[:-1])
    errors = (hidden @ weights[-1] - np.sin(inputs).sum(axis=1)) / len(inputs)
    weights[:-1] -= 0.05 * inputs.T @ (np.outer(errors, weights[-1]) * (1 - hidden**2))
    weights[-1] -= 0.05 * hidden.T @ errors


def fingerprint(weights: Weights) -> str:
    return hashlib.sha256(weights.tobytes()).hexdigest()[:12]


def undisturbed_result(seed: int, steps: int) -> str:
    weights = first_weights(seed)
    for step in range(steps):
        train_step(weights, seed, step)
    return fingerprint(weights)


def main() -> None:
    program, seed, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    checkpoint, weights, step = Path(f"checkpoint-{seed}.npz"), first_weights(seed), 0
    if checkpoint.exists():
        with np.load(checkpoint) as saved:
            weights, step = saved["weights"], int(saved["step"])
    while step < steps and not job.should_stop():
        train_step(weights, seed, step)
        time.sleep(STEP_SECONDS / SPEEDS[program][os.environ["DUETTO_NODE"].removesuffix("-node")])
        step += 1
        job.progress(step, steps)
    np.savez(checkpoint, weights=weights, step=step)
    if step == steps:
        print(fingerprint(weights), flush=True)


if __name__ == "__main__":
    main()
