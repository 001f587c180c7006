"""A plain torch.distributed script. Both of these work:

shunter run --nodes 2 --procs-per-node 2 -- python examples/allreduce.py
shunter run --nodes 2 --procs-per-node 2 -- torchrun examples/allreduce.py
"""

import os

import torch
from torch import distributed

distributed.init_process_group("gloo")
total = torch.tensor(distributed.get_rank() + 1)
distributed.all_reduce(total)
rank, size = distributed.get_rank(), distributed.get_world_size()
print(f"rank {rank} of {size}, local rank {os.environ['LOCAL_RANK']}: sum {total.item()}\n", end="")
distributed.destroy_process_group()
