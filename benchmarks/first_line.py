"""Prints the seconds from calling `train` to the first line of the function: CLIENT RUNTIME ROUNDS."""

import importlib.metadata
import json
import os
import sys
import tempfile
import time
from pathlib import Path

PATIENCE_SECONDS = 600


def plain():
    import time

    now = time.time()
    import os

    with open(os.environ["STAMP"], "w") as stamp:
        stamp.write(f"{now}\n")


def with_torch():
    """Timed once torch is loaded, since a torch job can do nothing before that."""
    import time

    import torch  # noqa: F401

    now = time.time()
    import os

    with open(os.environ["STAMP"], "w") as stamp:
        stamp.write(f"{now}\n")


def measure(package: str, runtime_name: str, stamp: Path) -> float:
    api = importlib.import_module(f"{package}.trainer")
    client = api.TrainerClient(backend_config=api.LocalProcessBackendConfig())
    trainer = api.CustomTrainer(func=plain if runtime_name == "python" else with_torch, env={"STAMP": str(stamp)})
    runtime = client.get_runtime(runtime_name if package == "shunter" else "torch-distributed")
    if package == "kubeflow":
        # Its jobs inherit nothing, and pip needs its settings.
        trainer.env = {**os.environ, **trainer.env}
        if runtime_name == "python":
            runtime.trainer.framework = "python"  # Its only way to run without torchrun.
        else:
            # It installs torch only when some package is asked for.
            trainer.packages_to_install = [f"torch=={importlib.metadata.version('torch').partition('+')[0]}"]

    started = time.time()
    name = client.train(runtime=runtime, trainer=trainer)
    client.wait_for_job_status(name, timeout=PATIENCE_SECONDS, polling_interval=1)
    return float(stamp.read_text()) - started


if __name__ == "__main__":
    package, runtime_name, rounds = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps([measure(package, runtime_name, Path(folder, str(n))) for n in range(int(rounds))]))
