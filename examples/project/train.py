"""Trains a small classifier with PyTorch's DistributedDataParallel, and goes on from its checkpoint if it has one."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def make_data(seed):
    """Return points in a plane, labelled by whether they lie inside a circle."""
    points = torch.randn(2048, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(points, (points.norm(dim=1) < 1.2).long())


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--pause", type=float, default=0, help="Seconds to wait after each epoch.")
    arguments = parser.parse_args()
    checkpoint = Path(os.environ.get("SHUNTER_CHECKPOINT_DIR", "."), "last.pt")

    dist.init_process_group("gloo")
    model, done = make_model(), 0
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if checkpoint.exists():
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["epoch"]
        print(f"resumed after epoch {done}")

    shared, data = nn.parallel.DistributedDataParallel(model), make_data(seed=0)
    loader = DataLoader(data, batch_size=128, sampler=DistributedSampler(data))
    for epoch in range(done + 1, arguments.epochs + 1):
        loader.sampler.set_epoch(epoch)
        for points, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(shared(points), labels)
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)
            print(f"epoch {epoch} loss={loss.item():.4f}")
        time.sleep(arguments.pause)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
