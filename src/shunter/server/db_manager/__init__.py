"""Katib's DB manager: the gRPC service through which collectors and training code report. It stores nothing itself."""

from shunter.server.db_manager.client import Client
from shunter.server.db_manager.service import Trials, serving

__all__ = ["Client", "Trials", "serving"]
