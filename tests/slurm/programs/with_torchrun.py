"""Adds up the ranks of all the processes that torchrun starts."""

import socket

import torch
import torch.distributed as distributed

distributed.init_process_group("gloo")
total = torch.tensor(distributed.get_rank() + 1)
distributed.all_reduce(total)
print(f"{socket.gethostname()} has {total.item()} from {distributed.get_world_size()}", flush=True)
distributed.destroy_process_group()
