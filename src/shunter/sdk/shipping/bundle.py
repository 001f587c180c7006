"""Packs a function and its arguments into the bytes that `shunter.injob.entry` runs."""

import functools
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Mapping

from shunter.injob.entry import BUNDLE_FORMAT
from shunter.model.errors import InvalidInputError
from shunter.model.submission import MAX_FUNCTION_BYTES
from shunter.model.units import format_memory
from shunter.sdk.shipping import modules
from shunter.sdk.shipping.packer import PROTOCOL, Packer


class UnshippableError(InvalidInputError):
    """`summary` leaves out the cause's own text, which may quote a value."""

    def __init__(self, summary: str, cause: BaseException, fix: str) -> None:
        super().__init__(f"{summary} ({' '.join(str(cause).split())}); {fix}")
        self.summary = summary


def function_name(function: Callable[..., object]) -> str:
    target = _target(function)
    return str(getattr(target, "__name__", type(target).__name__))


def pack_call(function: Callable[..., object], arguments: Mapping[str, object]) -> bytes:
    _check_call(function, arguments)
    module = getattr(_target(function), "__module__", None)
    home = module if isinstance(module, str) and modules.is_users_own(module) else None
    packer, call = _pickle(function, arguments, home)
    sources = modules.snapshot(packer.imports)
    if home in sources:
        # Other shipped code imports the function's module, and both must see the same classes.
        packer, call = _pickle(function, arguments, None)
        sources = modules.snapshot(packer.imports)
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    bundle = {
        "format": BUNDLE_FORMAT,
        "python": sys.version_info[:2],
        "script": function_name(function),
        "path": [entry for entry in path if not modules.is_site(entry) and not modules.is_standard(entry)],
        "site_path": [entry for entry in path if modules.is_site(entry)],
        "modules": sources,
        "partial_modules": packer.partial_modules,
        "lines": packer.lines,
        "call": call,
    }
    data = pickle.dumps(bundle, PROTOCOL)
    if len(data) > MAX_FUNCTION_BYTES:
        raise InvalidInputError(
            f"{function_name(function)} with its arguments and globals takes {format_memory(len(data))}, over the "
            f"limit of {format_memory(MAX_FUNCTION_BYTES)}; save large data to a file and load it in the function"
        )
    return data


def _pickle(function: Callable[..., object], arguments: Mapping[str, object], home: str | None) -> tuple[Packer, bytes]:
    packer = Packer(home)
    named = {name: packer.named(name, value) for name, value in arguments.items()}
    try:
        return packer, packer.pack((packer.named(function_name(function), function), named))
    except Exception as error:
        *users, culprit = packer.trail or [function_name(function)]
        context = f", which {users[-1]} uses" if users else ""
        kind = "the argument " if not users and culprit in arguments else ""
        fix = "create it inside the function, or pass what is needed to create it"
        raise UnshippableError(f"cannot ship {kind}{culprit!r}{context}", error, fix) from error


def _check_call(function: Callable[..., object], arguments: Mapping[str, object]) -> None:
    if not callable(function):
        raise InvalidInputError(f"func must be a function, not a {type(function).__name__}; pass it without calling it")
    if not isinstance(arguments, Mapping) or not all(isinstance(name, str) for name in arguments):
        raise InvalidInputError("func_args must be a dict from parameter names to values")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidInputError(f"{function_name(function)} is a generator, so calling it would run nothing")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InvalidInputError(
            f"func_args do not fit {function_name(function)}({', '.join(signature.parameters)}): {error}; "
            "they are passed as keywords"
        ) from None


def _target(function: Callable[..., object]) -> object:
    while isinstance(function, functools.partial):
        function = function.func
    return function
