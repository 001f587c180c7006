"""Kubeflow keeps `TrainJob` and `Step` in `trainer.types.types`, so they are there here too."""
