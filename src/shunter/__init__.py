"""Shunter queues, runs and traces ML training jobs.

The public Python interface is `shunter.report` and the package `shunter.trainer`. Every other module is
private and may change in any release.
"""

from shunter.injob.reporting import report

__version__ = "0.1.0"
__all__ = ["__version__", "report"]
