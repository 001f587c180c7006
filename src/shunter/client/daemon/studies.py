"""The studies of the local and container backends, which make each call a request to the daemon."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shunter.client.daemon.connection import Connection, long_poll_seconds, object_path
from shunter.client.encoding import encode_json
from shunter.client.studies import Studies, StudyRequest
from shunter.model.errors import NotFoundError, no_such_study
from shunter.model.studies.views import StudyPage, StudyReceipt, StudyView

if TYPE_CHECKING:
    from shunter.client.request import JobRequest
    from shunter.client.traces import ParentSpan


class LocalStudies(Studies):
    def __init__(self, connection: Connection, namespace: str, prepare: "Callable[[JobRequest], JobRequest]") -> None:
        """`prepare` adapts the trials' request to the backend, as it does that of any job."""
        self._connection, self._namespace, self._prepare = connection, namespace, prepare

    def start(self, request: StudyRequest, parent: "ParentSpan | None") -> StudyView:
        from shunter.client.daemon.submitting import note_submitted
        from shunter.client.extras import with_extras
        from shunter.client.study_request import build_study_submission

        notify = self._connection.notify
        request = dataclasses.replace(request, job=self._prepare(request.job))
        asked = build_study_submission(request, self._namespace, parent, notify)
        assert asked.template is not None
        with with_extras(asked.template, request.job.extras, request.job.project, notify) as template:
            submission = replace(asked, template=template, origin=template.origin)
            body = encode_json(submission, "a name, label or parameter of the study is not valid Unicode")
            receipt = self._connection.call("POST", "/v1/studies", StudyReceipt, body=body)
        note_submitted(request.job, receipt.notes, "the trials run", notify)
        return receipt.study

    def search(self, *, everywhere: bool = False) -> list[StudyView]:
        query = {"namespace": None if everywhere else self._namespace}
        return self._connection.call("GET", "/v1/studies", list[StudyView], query)

    def get(self, name: str) -> StudyView:
        return next(self.follow(name))

    def follow(self, name: str, seconds: float = 1) -> Iterator[StudyView]:
        cursor, uid = "", None
        while True:
            query = {"cursor": cursor, "wait": long_poll_seconds(seconds)}
            page = self._connection.call("GET", self._path(name), StudyPage, query)
            if uid not in (None, page.study.uid):
                raise NotFoundError(f"study {name!r} was deleted, and another has taken its name")
            cursor, uid = page.cursor, page.study.uid
            yield page.study

    def cancel(self, name: str, *, force: bool = False) -> None:
        self._connection.request("POST", f"{self._path(name)}/cancel", {"force": force})

    def suspend(self, name: str) -> None:
        self._connection.request("POST", f"{self._path(name)}/suspend")

    def resume(self, name: str) -> None:
        self._connection.request("POST", f"{self._path(name)}/resume")

    def extend(self, name: str, trials: int, parallel: int | None = None, max_failed: int | None = None) -> None:
        asked = {"token": os.urandom(8).hex(), "trials": trials, "parallel": parallel, "max_failed": max_failed}
        self._connection.request("POST", f"{self._path(name)}/extend", asked)

    def delete(self, name: str, *, force: bool = False, checkpoints: bool = False) -> None:
        self.cancel(name, force=force)
        with contextlib.suppress(NotFoundError):  # Someone else deleted it, or a repeated request did.
            self.wait_until_settled(name)
            self._connection.delete(self._path(name), name, {"checkpoints": checkpoints})

    def _path(self, name: str) -> str:
        return object_path(self._namespace, "studies", name, no_such_study)
