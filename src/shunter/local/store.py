"""The SQLite store. Only the daemon opens it, from one thread."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec import json, msgpack

from shunter.control.actions import Record
from shunter.local.disk import Disk
from shunter.local.home import open_private
from shunter.model.errors import UnavailableError
from shunter.model.job import Job
from shunter.model.state import JobState
from shunter.model.status import JobStatus
from shunter.model.study_views import StudyView
from shunter.model.submission import Submission
from shunter.model.transitions import Reprioritized, Submitted, Transition
from shunter.model.views import MetricPoint, Reported
from shunter.telemetry.gauges import JobCounts

# Step n leads from schema version n to n + 1. Add steps; never edit one that has been released.
_MIGRATIONS = [
    """
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        uid TEXT NOT NULL UNIQUE,
        namespace TEXT NOT NULL,
        name TEXT NOT NULL,
        queue TEXT NOT NULL,
        framework TEXT NOT NULL,
        runtime TEXT NOT NULL,
        state TEXT NOT NULL,
        -- 1 once the job has finished, its reports have been read and its trace is in the outbox.
        closed INTEGER NOT NULL DEFAULT 0,
        job TEXT NOT NULL,
        -- The fold of the job's transitions, kept so that a listing need not read them.
        status TEXT NOT NULL,
        reported TEXT NOT NULL DEFAULT '{}',
        reports_attempt INTEGER NOT NULL DEFAULT 1,
        reports_offset INTEGER NOT NULL DEFAULT 0,
        UNIQUE (namespace, name)
    );
    CREATE INDEX jobs_open ON jobs (id) WHERE NOT closed;
    CREATE INDEX jobs_by_state ON jobs (state, namespace, runtime, queue, framework);
    CREATE TABLE submissions (
        uid TEXT PRIMARY KEY REFERENCES jobs (uid) ON DELETE CASCADE,
        submission BLOB NOT NULL
    );
    CREATE TABLE transitions (
        uid TEXT NOT NULL REFERENCES jobs (uid) ON DELETE CASCADE,
        version INTEGER NOT NULL,
        transition TEXT NOT NULL,
        PRIMARY KEY (uid, version)
    ) WITHOUT ROWID;
    CREATE TABLE points (
        job INTEGER NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
        name TEXT NOT NULL,
        value NOT NULL,
        step INTEGER,
        time REAL NOT NULL,
        attempt INTEGER NOT NULL,
        rank INTEGER NOT NULL
    );
    CREATE INDEX points_by_job ON points (job);
    """,
    """
    -- JSON by key: the applied queue objects, the cordons, and what the Controller asked to remember.
    CREATE TABLE remembered (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    UPDATE jobs SET status = json_set(
        status, '$.queued_at', ifnull(json_extract(status, '$.retry_at'), json_extract(status, '$.changed_at'))
    ) WHERE state = 'Queued';
    """,
    """
    CREATE TABLE studies (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        uid TEXT NOT NULL UNIQUE,
        namespace TEXT NOT NULL,
        name TEXT NOT NULL,
        -- 1 once it has ended, and so have its trials.
        settled INTEGER NOT NULL,
        study TEXT NOT NULL,
        status TEXT NOT NULL,
        -- What a listing shows, kept so that it need not read the trials.
        view TEXT NOT NULL,
        UNIQUE (namespace, name)
    );
    -- Apart from its study's row, which is written at every change, since it may hold a large function.
    CREATE TABLE study_submissions (
        uid TEXT PRIMARY KEY REFERENCES studies (uid) ON DELETE CASCADE,
        submission BLOB NOT NULL
    );
    CREATE TABLE trials (
        study TEXT NOT NULL REFERENCES studies (uid) ON DELETE CASCADE,
        number INTEGER NOT NULL,
        trial TEXT NOT NULL,
        PRIMARY KEY (study, number)
    );
    """,
    """
    -- The owner is a job or a study, and may be deleted while its hook runs.
    CREATE TABLE hooks (
        owner TEXT NOT NULL,
        kind TEXT NOT NULL,
        state TEXT NOT NULL DEFAULT 'Waiting',
        message TEXT NOT NULL DEFAULT '',
        -- The supervisor's order, from the owner's end until the hook's.
        task TEXT,
        PRIMARY KEY (owner, kind)
    );
    CREATE INDEX hooks_by_state ON hooks (state);
    -- The closed jobs, for retention. `log_bytes` is NULL until a limit on size has it measured.
    CREATE TABLE finished (
        uid TEXT PRIMARY KEY REFERENCES jobs (uid) ON DELETE CASCADE,
        ended_at REAL NOT NULL,
        log_bytes INTEGER
    ) WITHOUT ROWID;
    CREATE INDEX finished_by_age ON finished (ended_at);
    CREATE INDEX finished_with_logs ON finished (ended_at) WHERE log_bytes IS NOT 0;
    CREATE INDEX finished_unmeasured ON finished (uid) WHERE log_bytes IS NULL;
    INSERT INTO finished (uid, ended_at) SELECT uid, json_extract(status, '$.changed_at') FROM jobs WHERE closed;
    CREATE TABLE finished_totals AS SELECT count(*) AS jobs, 0 AS log_bytes FROM finished;
    CREATE TRIGGER finished_added AFTER INSERT ON finished BEGIN UPDATE finished_totals SET jobs = jobs + 1; END;
    CREATE TRIGGER finished_measured AFTER UPDATE ON finished BEGIN
        UPDATE finished_totals SET log_bytes = log_bytes + ifnull(NEW.log_bytes, 0) - ifnull(OLD.log_bytes, 0);
    END;
    CREATE TRIGGER finished_removed AFTER DELETE ON finished BEGIN
        UPDATE finished_totals SET jobs = jobs - 1, log_bytes = log_bytes - ifnull(OLD.log_bytes, 0);
    END;
    CREATE INDEX studies_unsettled ON studies (id) WHERE NOT settled;
    CREATE INDEX studies_by_end ON studies (json_extract(view, '$.ended_at')) WHERE settled;
    """,
    """
    -- On a shared daemon: the Unix user that the hook runs as.
    ALTER TABLE hooks ADD COLUMN user INTEGER;
    """,
]
SCHEMA_VERSION = len(_MIGRATIONS)

_SELECT = "SELECT job, status, reported, closed, reports_attempt, reports_offset FROM jobs"
_JOB, _STATUS, _REPORTED = json.Decoder(Job), json.Decoder(JobStatus), json.Decoder(Reported)
_TRANSITION = json.Decoder(Transition)


class StoredJob(NamedTuple):
    job: Job
    status: JobStatus
    reported: Reported
    closed: bool
    reports_read: tuple[int, int]
    """The attempt, and the offset in its journal, up to which reports are in the store."""


class Store:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._disk = Disk(path.parent)
        os.close(open_private(path, os.O_RDWR | os.O_CREAT))
        self.db = sqlite3.connect(path, isolation_level=None)
        try:
            self._migrate()
        except sqlite3.DatabaseError as error:
            self.db.close()
            raise UnavailableError(
                f"cannot open {path}: {error}; it was left as it is, so restore it or move it away"
            ) from None

    def commit(self, records: Iterable[Record], submission: Submission | None, remember: Mapping[str, object]) -> None:
        """All of it reaches the disk, or none does. To remember None is to forget."""
        latest: dict[str, JobStatus] = {}
        with self.transaction():
            for key, value in remember.items():
                if value is None:
                    self.db.execute("DELETE FROM remembered WHERE key = ?", (key,))
                else:
                    self.db.execute("REPLACE INTO remembered VALUES (?, ?)", (key, as_json(value)))
            for record in records:
                job = record.job
                if isinstance(record.transition, Submitted):
                    self.db.execute(
                        "INSERT INTO jobs (uid, namespace, name, queue, framework, runtime, job, state, status) "
                        "VALUES (?, ?, ?, ?, ?, ?, ?, '', '')",
                        (job.uid, job.namespace, job.name, job.queue, job.framework, job.runtime, as_json(job)),
                    )
                    self.db.execute("INSERT INTO submissions VALUES (?, ?)", (job.uid, msgpack.encode(submission)))
                elif isinstance(record.transition, Reprioritized):
                    self.db.execute("UPDATE jobs SET job = ? WHERE uid = ?", (as_json(job), job.uid))
                row = (job.uid, record.status.version, as_json(record.transition))
                self.db.execute("INSERT INTO transitions VALUES (?, ?, ?)", row)
                latest[job.uid] = record.status
            self.db.executemany(
                "UPDATE jobs SET state = ?, status = ? WHERE uid = ?",
                [(str(status.state), as_json(status), uid) for uid, status in latest.items()],
            )

    def add_reports(self, uid: str, points: Sequence[MetricPoint], reported: Reported, read: tuple[int, int]) -> None:
        with self.transaction(sync=False):
            (job_id,) = self.db.execute("SELECT id FROM jobs WHERE uid = ?", (uid,)).fetchone()
            self._insert_points(job_id, points)
            self.db.execute(
                "UPDATE jobs SET reported = ?, reports_attempt = ?, reports_offset = ? WHERE id = ?",
                (as_json(reported), *read, job_id),
            )

    def add_read_points(self, uid: str, points: Sequence[MetricPoint]) -> None:
        """Those that a trial's collector found. Call it inside a transaction."""
        for job_id, text in self.db.execute("SELECT id, reported FROM jobs WHERE uid = ?", (uid,)).fetchall():
            self._insert_points(job_id, points)
            reported = _REPORTED.decode(text)
            reported.metrics.update((point.name, point.value) for point in points)
            self.db.execute("UPDATE jobs SET reported = ? WHERE id = ?", (as_json(reported), job_id))

    def mark_closed(self, uid: str) -> None:
        with self.transaction(sync=False):
            self.db.execute("UPDATE jobs SET closed = 1 WHERE uid = ?", (uid,))
            self.db.execute(
                "INSERT OR IGNORE INTO finished (uid, ended_at) "
                "SELECT uid, json_extract(status, '$.changed_at') FROM jobs WHERE uid = ?",
                (uid,),
            )

    def delete(self, uid: str) -> None:
        with self.transaction():
            self.db.execute("DELETE FROM jobs WHERE uid = ?", (uid,))

    def remembered(self) -> dict[str, str]:
        return dict(self.db.execute("SELECT key, value FROM remembered"))

    def find(self, namespace: str, name: str) -> StoredJob | None:
        return next(self._select("WHERE namespace = ? AND name = ?", namespace, name), None)

    def get(self, uid: str) -> StoredJob | None:
        return next(self._select("WHERE uid = ?", uid), None)

    def owner(self, uid: str) -> int | None:
        row = self.db.execute("SELECT json_extract(job, '$.owner') FROM jobs WHERE uid = ?", (uid,)).fetchone()
        return row[0] if row else None

    def names_from(self, namespace: str, start: str) -> list[str]:
        query = "SELECT name FROM jobs WHERE namespace = ?1 AND name >= ?2 AND name < ?2 || '~'"
        return [name for (name,) in self.db.execute(query, (namespace, start))]

    def has_study(self, namespace: str, name: str) -> bool:
        query = "SELECT 1 FROM studies WHERE namespace = ? AND name = ?"
        return self.db.execute(query, (namespace, name)).fetchone() is not None

    def study(self, namespace: str, name: str) -> StudyView | None:
        """As it was last saved, without its trials."""
        rows = self.db.execute("SELECT view FROM studies WHERE namespace = ? AND name = ?", (namespace, name))
        return next((json.decode(view, type=StudyView) for (view,) in rows.fetchall()), None)

    def study_name(self, uid: str) -> tuple[str, str] | None:
        return next(iter(self.db.execute("SELECT namespace, name FROM studies WHERE uid = ?", (uid,)).fetchall()), None)

    def has_uid(self, uid: str) -> bool:
        """Of a job or a study."""
        query = "SELECT 1 FROM jobs WHERE uid = ?1 UNION SELECT 1 FROM studies WHERE uid = ?1"
        return self.db.execute(query, (uid,)).fetchone() is not None

    def unclosed(self) -> list[StoredJob]:
        return list(self._select("WHERE NOT closed ORDER BY id"))

    def to_collect(self) -> list[str]:
        """The uids of jobs that are running, or have finished and are not yet closed."""
        rows = self.db.execute("SELECT uid FROM jobs WHERE NOT closed AND +state NOT IN ('Queued', 'Suspended')")
        return [uid for (uid,) in rows]

    def is_closed(self, uid: str) -> bool:
        return self.db.execute("SELECT 1 FROM jobs WHERE uid = ? AND NOT closed", (uid,)).fetchone() is None

    def search(
        self, namespace: str | None, runtime: str | None, states: Sequence[JobState], most_finished: int | None
    ) -> tuple[list[StoredJob], int]:
        """Matching jobs, oldest first, and how many older finished ones were left out."""
        query = (
            "SELECT id FROM jobs WHERE state = ? AND namespace = ifnull(?, namespace) AND runtime = ifnull(?, runtime)"
        )
        unfinished: list[int] = []
        finished: list[int] = []
        for state in set(states or JobState):
            rows = self.db.execute(query, (str(state), namespace, runtime))
            (finished if state.finished else unfinished).extend(job_id for (job_id,) in rows)
        kept = sorted(finished, reverse=True)[:most_finished]
        found = self._select("WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id", as_json(unfinished + kept))
        return list(found), len(finished) - len(kept)

    def counts(self) -> JobCounts:
        rows = self.db.execute("SELECT queue, framework, state, count(*) FROM jobs GROUP BY 1, 2, 3")
        return {(queue, framework, state): count for queue, framework, state, count in rows}

    def submission(self, uid: str) -> Submission:
        (data,) = self.db.execute("SELECT submission FROM submissions WHERE uid = ?", (uid,)).fetchone()
        return msgpack.decode(data, type=Submission)

    def transitions(self, uid: str) -> list[Transition]:
        rows = self.db.execute("SELECT transition FROM transitions WHERE uid = ? ORDER BY version", (uid,))
        return [_TRANSITION.decode(text) for (text,) in rows]

    def points(self, uid: str) -> list[MetricPoint]:
        rows = self.db.execute(
            "SELECT name, value, step, time, attempt, rank FROM points "
            "WHERE job = (SELECT id FROM jobs WHERE uid = ?) ORDER BY rowid",
            (uid,),
        )
        return [MetricPoint(*row) for row in rows]

    def _insert_points(self, job_id: int, points: Sequence[MetricPoint]) -> None:
        self.db.executemany(
            "INSERT INTO points VALUES (?, ?, ?, ?, ?, ?, ?)",
            [(job_id, p.name, p.value, p.step, p.time, p.attempt, p.rank) for p in points],
        )

    def _select(self, clause: str, *parameters: object) -> Iterator[StoredJob]:
        rows = self.db.execute(f"{_SELECT} {clause}", parameters).fetchall()
        for job, status, reported, closed, attempt, offset in rows:
            decoded = _JOB.decode(job), _STATUS.decode(status), _REPORTED.decode(reported)
            yield StoredJob(*decoded, bool(closed), (attempt, offset))

    def _migrate(self) -> None:
        (version,) = self.db.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            self.db.close()
            raise UnavailableError(
                f"{self._path} has schema version {version}, and this Shunter reads up to {SCHEMA_VERSION}; "
                "upgrade Shunter, or set SHUNTER_HOME to another folder"
            )
        # secure_delete: a deleted job's environment must not linger in free pages.
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
            self.db.execute(f"PRAGMA {pragma}")
        for reached, script in enumerate(_MIGRATIONS[version:], start=version + 1):
            self.db.executescript(f"BEGIN; {script}; PRAGMA user_version = {reached}; COMMIT;")

    @contextmanager
    def transaction(self, *, sync: bool = True) -> Iterator[None]:
        """Without `sync`, a power cut may undo it, but only together with all that came after it."""
        if sync:
            self._disk.make_room()
        try:
            self.db.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            with self.db:
                self.db.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.Error as error:
            if sync:
                self._disk.ran_out()
            raise UnavailableError(f"cannot write to {self._path}: {error}") from error


def as_json(value: object) -> str:
    return json.encode(value).decode()
