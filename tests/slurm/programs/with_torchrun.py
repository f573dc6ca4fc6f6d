"""Adds up the ranks of all the processes that torchrun starts."""

import socket

import torch
import torch.distributed as distributed

distributed.init_process_group("gloo")
total = torch.tensor(distributed.get_rank() + 1)
distributed.all_reduce(total)
# The ranks share one output, so each line is written in one piece.
print(f"{socket.gethostname()} has {total.item()} from {distributed.get_world_size()}\n", end="", flush=True)
distributed.destroy_process_group()
