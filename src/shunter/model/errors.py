"""Errors meant for users. Each message is one line that names the cause and, where there is one, the fix."""

from collections.abc import Iterable


class ShunterError(Exception):
    """Base of every error that Shunter raises on purpose."""


class InvalidInputError(ShunterError, ValueError):
    """The request is wrong, or can never be met. Nothing was changed."""


# Kubeflow raises ValueError for these two on one backend and RuntimeError on another, so they are both.
class NotFoundError(ShunterError, ValueError, RuntimeError):
    """There is no such job, step or runtime."""


class ConflictError(ShunterError, ValueError, RuntimeError):
    """The name is taken, or the job's state does not allow the request."""


class ForbiddenError(ShunterError, RuntimeError):
    """The caller may not do that."""


class UnavailableError(ShunterError, RuntimeError):
    """The backend cannot be reached or cannot serve the request."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a remark such as ` (did you mean 'x'?)` with the nearest known word, or "" when none is near."""
    import difflib

    near = difflib.get_close_matches(word, list(known), n=1)
    return f" (did you mean {near[0]!r}?)" if near else ""


def no_such_job(name: object, where: str = "") -> NotFoundError:
    return NotFoundError(f"there is no job {name!r}{where}; `shunter jobs -A` lists them")


def no_such_study(name: object, where: str = "") -> NotFoundError:
    return NotFoundError(f"there is no study {name!r}{where}; `shunter studies -A` lists them")


def no_such_prerequisite(name: str) -> NotFoundError:
    return NotFoundError(f"there is no job or study {name!r} to run after; submit it first")


def priority_is_fixed(name: str) -> ConflictError:
    return ConflictError(f"job {name!r} has started, so its priority stays; suspend it first to change it")


def job_replaced(name: str) -> NotFoundError:
    """Return the error for a job that was deleted, and whose name another job now has."""
    return NotFoundError(f"job {name!r} was deleted, and another has taken its name")
