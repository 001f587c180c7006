"""Calls the hooks of jobs and studies that have ended.

A hook's owner is a job or a study. The hook gets a row in the store when its owner is submitted. When the owner ends,
the row gets a launch spec, so that the hook outlives a deleted owner. A supervisor runs that spec, so that the hook
outlives the daemon and never runs twice.
"""

import asyncio
import contextlib
import json
import logging
import sys
from pathlib import Path
from typing import Any

from shunter import injob
from shunter.core.control import events
from shunter.core.explain.end_event import end_variables
from shunter.daemon.store.database import PAGE_BYTES
from shunter.daemon.store.store import Store
from shunter.executor.executor import Executors, StepEvent, StepKey
from shunter.executor.job_handle import JobHandle
from shunter.executor.launch_spec import process_attributes, step_mark, unescape_environ
from shunter.host import clock
from shunter.host.home import Home, remove_folder
from shunter.injob import variables
from shunter.model.errors import UnavailableError
from shunter.model.studies.views import StudyView
from shunter.model.submission import Hooks, Submission, unescape_os_text
from shunter.model.views import HookView, JobView

_log = logging.getLogger(__name__)

COMMAND, WEBHOOK = "command", "webhook"
_POST = (sys.executable, "-I", "-S", str(Path(injob.__file__).with_name("pod") / "post.py"))
_GRACE_SECONDS = 5
_MOST_AT_ONCE = 16
_OUTPUT_BYTES = 4096
_FOLDER_SUFFIX = "-hook"


class HookRunner:
    """Stores the hooks of jobs and studies, runs them when their owners end, and keeps their outcomes."""

    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store, self._db = home, store, store.db
        self._executors = Executors(home, self._on_step_event)
        self._running: dict[StepKey, str] = {}
        """The running hooks, each with the message of its failure, or "" if it has not failed."""
        self.ended = asyncio.Event()
        """This is set whenever a hook has ended."""

    def register(self, owner: str, hooks: Hooks | None, user: int | None) -> None:
        """Store an owner's hooks as Waiting. Call it before the owner is stored, whose commit syncs these rows too."""
        if hooks:
            kinds = [kind for kind, given in ((COMMAND, hooks.command), (WEBHOOK, hooks.url)) if given]
            with self._store.transaction(sync=False):
                rows = [(owner, kind, user) for kind in kinds]
                self._db.executemany("INSERT OR IGNORE INTO hooks (owner, kind, user) VALUES (?, ?, ?)", rows)

    def owners_in_state(self, state: str) -> set[str]:
        """Return the uids of the jobs and studies that have a hook in this state."""
        return {owner for (owner,) in self._db.execute("SELECT owner FROM hooks WHERE state = ?", (state,))}

    def waiting_kinds(self, owner: str) -> list[str]:
        """Return the kinds of the owner's hooks that have not been called yet."""
        query = "SELECT kind FROM hooks WHERE owner = ? AND +state = 'Waiting'"
        return [kind for (kind,) in self._db.execute(query, (owner,))]

    def is_command_running(self, owner: str) -> bool:
        """Return whether the owner's command hook is running, or is only waiting for its turn."""
        query = "SELECT 1 FROM hooks WHERE owner = ? AND kind = ? AND state = 'Running'"
        return bool(self._db.execute(query, (owner, COMMAND)).fetchall())

    def call(self, submission: Submission, ended: JobView | StudyView) -> None:
        """Give the waiting hooks of a job or a study that has ended their launch specs, and start them.

        A hook beyond the limit on how many run at once starts later.
        """
        # The spaces push the variables into pages that SQLite wipes, as `encode_padded` does for a submission.
        specs = [
            (" " * PAGE_BYTES + json.dumps(_hook_spec(kind, submission, ended)), ended.uid, kind)
            for kind in self.waiting_kinds(ended.uid)
        ]
        with self._store.transaction():
            self._db.executemany("UPDATE hooks SET state = 'Running', task = ? WHERE owner = ? AND kind = ?", specs)
        self.start_due()

    def start_due(self) -> None:
        """Start the hooks that are due, up to the limit, and adopt those that an earlier daemon started."""
        query = "SELECT owner, kind FROM hooks WHERE state = 'Running' ORDER BY rowid LIMIT ?"
        for owner, kind in self._db.execute(query, (_MOST_AT_ONCE,)).fetchall():
            key = _step_key(owner, kind)
            if key not in self._running and len(self._running) < _MOST_AT_ONCE:
                task, user = self._db.execute(
                    "SELECT task, user FROM hooks WHERE owner = ? AND kind = ?", (owner, kind)
                ).fetchone()
                spec = _HookLaunch(key, self._db.decode(json.loads, task, "the command of a hook"))
                self._running[key] = ""
                self._executors.of(user).start(key, spec)

    def forget(self, owner: str) -> None:
        """Remove the hooks of an owner that is gone. A hook that is due is still called, and removed afterwards."""
        query = "SELECT kind, user FROM hooks WHERE owner = ? AND +state != 'Running'"
        for kind, user in self._db.execute(query, (owner,)).fetchall():
            home = self._home.of(user)
            home.act(remove_folder, home.job(_step_key(owner, kind).uid).path)
            with self._store.transaction(sync=False):
                self._db.execute("DELETE FROM hooks WHERE owner = ? AND kind = ?", (owner, kind))
            self._db.note_erased()

    def views(self, owner: str) -> list[HookView]:
        """Return the state and the last output of each of the owner's hooks."""
        rows = self._db.execute("SELECT kind, state, message, user FROM hooks WHERE owner = ? ORDER BY kind", (owner,))
        return [
            HookView(kind, state, message, self._output_tail(_step_key(owner, kind), user))
            for kind, state, message, user in rows
        ]

    def close(self) -> None:
        """Stop watching the running hooks, whose processes go on."""
        self._executors.close()

    def _on_step_event(self, event: StepEvent) -> None:
        """Note a hook's failure, or store its outcome once its processes are gone."""
        key = StepKey(event.uid, event.attempt, event.step)
        if key not in self._running:
            return
        if isinstance(event, events.StepFailing):
            self._running[key] = f"the {event.failure.message}"
        elif isinstance(event, events.StepDown):
            failure_message = self._running.pop(key)
            if event.stopped:
                failure_message = f"the {key.step} did not finish in time, and was stopped"
            # If this cannot be stored, the next `start_due` reads the outcome again.
            with contextlib.suppress(UnavailableError):
                self._store_outcome(key.uid.removesuffix(f"-{key.step}{_FOLDER_SUFFIX}"), key.step, failure_message)
                asyncio.get_running_loop().call_soon(self.start_due)

    def _store_outcome(self, owner: str, kind: str, failure_message: str) -> None:
        """Store a hook's outcome, which is a failure if its message is not empty.

        It sets `ended`, and removes the hook if its owner has been deleted meanwhile.
        """
        if failure_message:
            _log.warning("a hook of %s failed: %s", owner, failure_message)
        with self._store.transaction():
            self._db.execute(
                "UPDATE hooks SET state = ?, message = ?, task = NULL WHERE owner = ? AND kind = ?",
                ("Failed" if failure_message else "Succeeded", failure_message, owner, kind),
            )
        self.ended.set()
        if not self._store.has_uid(owner):
            self.forget(owner)
            self._db.purge_log()

    def _output_tail(self, key: StepKey, user: int | None) -> str:
        """Return the end of a hook's log."""
        handle = JobHandle(self._home.of(user), key.uid)
        return handle.log_tail(key.attempt, key.step, _OUTPUT_BYTES).decode(errors="replace")


def _step_key(owner: str, kind: str) -> StepKey:
    """Return the key of the step that a hook runs as."""
    return StepKey(f"{owner}-{kind}{_FOLDER_SUFFIX}", 1, kind)


class _HookLaunch:
    """A hook's stored launch spec, which gets its deadline when the hook starts."""

    def __init__(self, key: StepKey, task: dict[str, Any]) -> None:
        self._step_key, self._task = key, task

    def for_step(self, step: str) -> dict[str, Any]:
        deadline = clock.now() + self._task["timeout_seconds"]
        # The path of our script may have changed since an earlier version stored it.
        task = self._task | {"command": _POST} if step == WEBHOOK else self._task
        return task | {"processes": [{variables.STEP_MARK: step_mark(*self._step_key)}], "deadline": deadline}


def _hook_spec(kind: str, submission: Submission, ended: JobView | StudyView) -> dict[str, Any]:
    """Return the launch spec of a hook. For a study, `submission` is the template of its trials.

    In place of a deadline the spec has `timeout_seconds`.
    """
    hooks = submission.hooks
    assert hooks is not None
    inherited = submission.origin.environ.copy()
    # A container's variables, such as its PATH, would be wrong out here.
    for program in () if submission.containment else submission.programs.values():
        inherited |= program.env
    about_end = end_variables(ended)
    if isinstance(ended, JobView):
        about_end[variables.CHECKPOINT_DIR] = ended.checkpoint_dir or ""
    spec = process_attributes(submission.origin, "")
    if kind == WEBHOOK:
        about_end[variables.WEBHOOK] = hooks.url
        spec["directory"] = "/"  # The job's may be gone, which may be why it failed.
    return spec | {
        "command": _POST if kind == WEBHOOK else list(map(unescape_os_text, hooks.command)),
        "environ": unescape_environ(inherited) | about_end,
        "grace_seconds": _GRACE_SECONDS,
        "timeout_seconds": hooks.timeout_seconds,
    }
