"""shunter run --runtime jax-distributed --nodes 2 -- python examples/jax_allgather.py"""

import os

import jax
from jax.experimental import multihost_utils

# JAX reads JAX_COORDINATOR_ADDRESS itself.
jax.distributed.initialize(
    num_processes=int(os.environ["JAX_NUM_PROCESSES"]), process_id=int(os.environ["JAX_PROCESS_ID"])
)
gathered = multihost_utils.process_allgather(jax.numpy.array(jax.process_index() * 10))
print(f"process {jax.process_index()} of {jax.process_count()}: gathered {gathered.tolist()}")
