"""Trains a small convolutional network on scikit-learn's handwritten digits, with DDP on two nodes.

This is what `make demo` runs. The function, with the imports and helpers that it uses, is shipped to the job.
"""

import os
import subprocess
import sys
from pathlib import Path

from opentelemetry import trace

import shunter
from shunter.trainer import CustomTrainer, TrainerClient, update_trainjob_status

BATCH_SIZE = 32


def load_split():
    import torch
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16).float().unsqueeze(1), torch.tensor(digits.target)
    return train_test_split(images, labels, test_size=0.25, stratify=digits.target, random_state=0)


def fit(epochs, lr):
    # Spans made here nest under the replica's, with no set-up.
    span = trace.get_tracer("digits").start_as_current_span

    with span("import torch"):
        import torch
        from torch import distributed, nn
        from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    with span("load data"):
        train_images, test_images, train_labels, test_labels = load_split()
        data = TensorDataset(train_images, train_labels)

    with span("join the gang"):
        distributed.init_process_group("gloo")

    with span("build model"):
        torch.manual_seed(0)
        layers = [nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Flatten(), nn.Linear(288, 10)))
        optimizer = torch.optim.Adam(model.parameters(), lr)

    sampler, is_leader = DistributedSampler(data), distributed.get_rank() == 0
    for epoch in range(1, epochs + 1):
        with span("epoch"):
            sampler.set_epoch(epoch)
            for images, labels in DataLoader(data, BATCH_SIZE, sampler=sampler):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
        if is_leader:
            print(f"epoch {epoch:2}: loss {loss.item():.4f} on {distributed.get_world_size()} nodes")
            shunter.report(loss=loss, step=epoch)
            update_trainjob_status(progress_percent=100 * epoch / epochs)

    if is_leader:
        with span("evaluate"), torch.no_grad():
            correct = model.module(test_images).argmax(dim=1) == test_labels
            shunter.report(accuracy=correct.float().mean(), test_images=len(correct))
            torch.save(model.module.state_dict(), Path(os.environ["SHUNTER_CHECKPOINT_DIR"], "model.pt"))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    client = TrainerClient()
    name = client.train(trainer=CustomTrainer(func=fit, func_args={"epochs": 12, "lr": 0.005}, num_nodes=2))
    print(f"Submitted job {name}", flush=True)
    for line in client.get_job_logs(name, follow=True):
        print(line, flush=True)
    job = client.wait_for_job_status(name)
    print(f"\nAccuracy on {job.metrics['test_images']:.0f} held-out digits: {job.metrics['accuracy']:.1%}")
    print(f"The model is in {job.checkpoint_dir}\n", flush=True)
    subprocess.run([sys.executable, "-m", "shunter", "trace", name], check=True)
