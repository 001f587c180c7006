"""The variables through which a job's processes find one another."""

from typing import NamedTuple

from shunter.model.job import Job, Replica, Role, TraceContext


class Process(NamedTuple):
    job: Job
    replica: Replica
    local_rank: int
    host: str
    port: int

    @property
    def rank(self) -> int:
        return self.replica.first_rank + self.local_rank


def for_any(process: Process) -> dict[str, str]:
    """What torchrun reads (`PET_*`) and what it sets, so that a script works with or without it."""
    job, replica = process.job, process.replica
    values = {
        "RANK": process.rank,
        "WORLD_SIZE": job.world_size,
        "LOCAL_RANK": process.local_rank,
        "LOCAL_WORLD_SIZE": replica.role.processes,
        "NODE_RANK": replica.node_rank,
        "GROUP_RANK": replica.node_rank,
        "MASTER_ADDR": process.host,
        "MASTER_PORT": process.port,
        "PET_NNODES": job.replica_count,
        "PET_NPROC_PER_NODE": replica.role.processes,
        "PET_NODE_RANK": replica.node_rank,
        "PET_MASTER_ADDR": process.host,
        "PET_MASTER_PORT": process.port,
    }
    return {name: str(value) for name, value in values.items()}


def for_torch(process: Process) -> dict[str, str]:
    # Libraries test this variable to learn that the processes are already started.
    return for_any(process) | {"TORCHELASTIC_RUN_ID": process.job.uid}


def for_jax(process: Process) -> dict[str, str]:
    return for_any(process) | {
        "JAX_COORDINATOR_ADDRESS": f"{process.host}:{process.port}",
        "JAX_NUM_PROCESSES": str(process.job.world_size),
        "JAX_PROCESS_ID": str(process.rank),
    }


def for_xgboost(process: Process) -> dict[str, str]:
    return for_any(process) | {
        "DMLC_TRACKER_URI": process.host,
        "DMLC_TRACKER_PORT": str(process.port),
        "DMLC_NUM_WORKER": str(process.job.world_size),
        "DMLC_TASK_ID": str(process.rank),
    }


def _every_variable() -> frozenset[str]:
    job = Job(uid="", name="", runtime="", roles=(Role(),), trace=TraceContext(""))
    process = Process(job, next(job.replicas()), 0, "", 0)
    return frozenset(for_torch(process) | for_jax(process) | for_xgboost(process))


EVERY_VARIABLE = _every_variable()
