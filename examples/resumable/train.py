"""A PyTorch training loop that can be stopped and resumed.

duetto submit --resumable --stop-signal USR1 --gpus 1 -- python train.py checkpoint.pt
"""

import argparse
from pathlib import Path

import torch

from duetto import job

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path, help="a file that every node can reach")
parser.add_argument("--steps", type=int, default=3000)
options = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
step = 0
if options.checkpoint.exists():
    saved = torch.load(options.checkpoint, map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
    print(f"resuming at step {step}")

while step < options.steps and not job.should_stop():
    # Each batch depends only on its step, so a resumed run sees the same data as an undisturbed one.
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(step)).to(device)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
    job.progress(step, options.steps)

# Renaming replaces the checkpoint in one step, so a job that is killed never leaves half of one.
draft = options.checkpoint.with_suffix(".new")
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
draft.replace(options.checkpoint)
if step == options.steps:
    print(f"the weights sum to {sum(weights.sum().item() for weights in model.parameters())}")
