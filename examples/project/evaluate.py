"""Scores the checkpoint of the job that this one ran after, and saves the result among its own checkpoints."""

import json
import os
from pathlib import Path

import torch
from train import make_data, make_model

state, model = torch.load(Path(os.environ["SHUNTER_AFTER_DIRS"], "last.pt")), make_model()
model.load_state_dict(state["model"])
points, labels = make_data(seed=1).tensors
result = {"epochs": state["epoch"], "accuracy": (model(points).argmax(dim=1) == labels).float().mean().item()}
Path(os.environ["SHUNTER_CHECKPOINT_DIR"], "result.json").write_text(json.dumps(result))
print(f"accuracy={result['accuracy']:.4f}")
