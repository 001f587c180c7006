"""Reads what a trial has printed, written, served or reported since it was last read. It blocks."""

import time
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shunter.collecting.sources import read_source
from shunter.local.home import JobFolder
from shunter.local.journals import is_relayed, whole_lines
from shunter.local.orders import LOOPBACK
from shunter.local.supervisor import protocol
from shunter.model.job import Job, leading_step
from shunter.model.state import JobState
from shunter.model.status import JobStatus
from shunter.model.study import Study
from shunter.model.trials import Point, metric_value
from shunter.model.views import Reported
from shunter.telemetry.inside import read_reports

_MOST_HELD_LINES = 1000


class Cursor(msgspec.Struct, frozen=True, omit_defaults=True):
    attempt: int = 1
    reports: int = 0
    """An offset in that attempt's journal."""
    source: str = ""
    rank: int | None = None


class Batch(NamedTuple):
    attempt: int
    points: list[Point]
    names: set[str]
    cursor: str
    more: bool
    problem: str
    """Why its source cannot be read."""


def read_trial(study: Study, folder: JobFolder, job: Job, status: JobStatus, place: str, since: str) -> Batch:
    """A batch is of one attempt. `place` is the collector's path or port."""
    cursor = msgspec.json.decode(since, type=Cursor) if since else Cursor()
    collector, attempt = study.collector, cursor.attempt
    lines = whole_lines(folder.reports(attempt), cursor.reports)
    # What a custom collector has read gives way to what the code has reported, as with any other collector.
    collected = list(filter(is_relayed, lines)) if collector.kind == "Custom" else []
    own = [line for line in lines if not is_relayed(line)] if collected else lines
    reported = read_reports(own, attempt, Reported())[0]
    over, rank = attempt < status.attempt or not status.state.active, cursor.rank
    # Each process of a gang may report, and a step must count once. The lowest rank gets a step's time to come.
    if rank is None and (ranks := [each.rank for each in reported if each.name == study.objective.metric]):
        if 0 in ranks or len(set(ranks)) < len(ranks) or over or len(lines) > _MOST_HELD_LINES:
            rank = min(ranks)
        else:
            lines, reported, collected = [], [], []
    points = [
        Point(each.name, metric_value(each.value), each.time, each.step, pushed=True)
        for each in reported
        if each.name != study.objective.metric or each.rank == rank
    ]
    points += [
        Point(each.name, metric_value(each.value), each.time)
        for each in read_reports(collected, attempt, Reported())[0]
    ]
    cursor = replace(cursor, reports=cursor.reports + sum(map(len, lines)), rank=rank)
    names, more, problem = set[str](), bool(lines), ""
    if collector.kind == "StdOut":
        place = str(folder.step(attempt, leading_step(job.steps()), protocol.LOG))
    elif collector.kind == "PrometheusMetric":
        # Once the trial has stopped, the port may be another's.
        serving = status.state is JobState.RUNNING and not over
        place = f"http://{LOOPBACK}:{place}{collector.path or '/metrics'}" if serving else ""
    elif collector.kind not in ("File", "TensorFlowEvent") or attempt < status.attempt:
        place = ""  # All attempts write to one place, and what is there now may be a later one's.
    if place:
        read = read_source(collector, study.objective.names, place, cursor.source, time.time(), final=over)
        points, names, more = points + read.points, read.names, more or read.more
        cursor, problem = replace(cursor, source=read.cursor), read.problem
    if attempt < status.attempt and not more:
        cursor, more = Cursor(attempt + 1, source="" if collector.kind == "StdOut" else cursor.source), True
    return Batch(attempt, points, names, msgspec.json.encode(cursor).decode(), more, problem)
