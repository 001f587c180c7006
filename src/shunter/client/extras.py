"""What a request may ask beside running the job: prerequisites, a snapshot, hooks and stall limits."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from msgspec.structs import replace

from shunter.model.errors import InvalidInputError
from shunter.model.job import StallLimits, check_name
from shunter.model.submission import DEFAULT_HOOK_SECONDS, Hooks, Submission, escape_os_text

if TYPE_CHECKING:
    from shunter.client.project import Project


@dataclasses.dataclass(kw_only=True)
class Extras:
    """The options of a job that say nothing of its processes."""

    after: tuple[str, ...] = ()
    snapshot: bool = False
    on_end: tuple[str, ...] = ()
    webhook: str | None = None
    hook_seconds: float | None = None
    stalls: StallLimits = dataclasses.field(default_factory=StallLimits)


def shell_command(text: str, what: str) -> tuple[str, ...]:
    """Return the command that runs this text in /bin/sh. `what` names the option in an error."""
    if not text.strip():
        raise InvalidInputError(f"{what} needs a command, such as 'echo $SHUNTER_JOB is $SHUNTER_STATE >> ended.txt'")
    return "/bin/sh", "-c", text


@contextlib.contextmanager
def with_extras(
    submission: Submission, extras: Extras, project: "Project | None", notify: Callable[[str], None]
) -> Iterator[Submission]:
    """Yield the submission with its prerequisites, hooks, stall limits and snapshot.

    Submit inside the block, so that a job that is refused leaves no snapshot behind.
    """
    after = tuple(check_name(name, "the prerequisite") for name in dict.fromkeys(extras.after))
    job = replace(submission.job, stalls=None if extras.stalls == StallLimits() else extras.stalls)
    submission = replace(submission, job=job, after=after, hooks=build_hooks(extras))
    if not extras.snapshot:
        yield submission
        return
    from shunter.client.daemon.snapshots import move_into_snapshot

    with move_into_snapshot(submission, project, notify) as moved:
        yield moved


def build_hooks(extras: Extras) -> Hooks | None:
    """Return the checked hooks, or None if there are none."""
    if not extras.on_end and extras.webhook is None:
        if extras.hook_seconds:
            raise InvalidInputError("there is no hook for the hook timeout to limit; add --on-end or --webhook")
        return None
    if any("\0" in word for word in extras.on_end):
        raise InvalidInputError("the command to run at the end holds a NUL character, which no command can")
    url = "" if extras.webhook is None else _check_webhook_url(extras.webhook.strip())
    return Hooks(tuple(map(escape_os_text, extras.on_end)), url, extras.hook_seconds or DEFAULT_HOOK_SECONDS)


def _check_webhook_url(url: str) -> str:
    """Return the URL if it is valid. The error does not quote it, since a webhook's address is often its password."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if re.fullmatch(r"[!-~]+", url) and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise InvalidInputError("the webhook must be an http:// or https:// URL, with spaces and accents percent-encoded")
