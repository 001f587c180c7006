"""Watches a pod's GPUs for the idle limits, since Kubernetes does not tell the operator how busy they are."""

from __future__ import annotations

import ctypes
import json
import os
import threading
import time

_LONGEST_PAUSE_SECONDS = 5


class _Utilization(ctypes.Structure):
    _fields_ = (("gpu", ctypes.c_uint), ("memory", ctypes.c_uint))


def watch_in_thread(journal: int, seconds: float) -> None:
    """From now on, write to the journal whenever a card has been idle for `seconds`, and when it is busy again.

    The record has each card's idle time, which is 0 for one that is not yet idle for long enough.
    """
    threading.Thread(target=_watch, args=(journal, seconds), daemon=True).start()


def _watch(journal: int, seconds: float) -> None:
    """Sample the cards for ever. With no driver's library in the pod, it returns at once."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return
    count = ctypes.c_uint()
    if nvml.nvmlInitWithFlags(0) or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return
    busy_at, told = [time.monotonic()] * count.value, [False] * count.value
    while True:
        time.sleep(min(_LONGEST_PAUSE_SECONDS, seconds / 4))
        now = time.monotonic()
        busy_at = [at if _is_idle(nvml, index) else now for index, at in enumerate(busy_at)]
        if (are_idle := [now - at >= seconds for at in busy_at]) != told:
            told = are_idle
            record = {"idle_cards": [now - at if now - at >= seconds else 0 for at in busy_at]}
            os.write(journal, b"\n" + json.dumps(record).encode() + b"\n")


def _is_idle(nvml: ctypes.CDLL, index: int) -> bool:
    """Tell whether the card is known to do nothing. One that cannot be read does not count."""
    card, percents = ctypes.c_void_p(), _Utilization()
    if nvml.nvmlDeviceGetHandleByIndex_v2(ctypes.c_uint(index), ctypes.byref(card)):
        return False
    return not nvml.nvmlDeviceGetUtilizationRates(card, ctypes.byref(percents)) and not percents.gpu
