"""Reads and checks `config.toml`, the settings of one machine."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shunter.host.disk_space import USUAL_LOG_LIMIT
from shunter.model.constraints import Policy
from shunter.model.errors import InvalidInputError, did_you_mean
from shunter.model.job import USUAL_STALLS, StallLimit, StallLimits
from shunter.model.queues import Defaults
from shunter.model.resources import Card
from shunter.model.text import decode_text
from shunter.model.units import parse_count, parse_cpu, parse_duration, parse_memory
from shunter.profiling.address import check_pyroscope_url

BACKENDS = ("local", "container", "kubernetes")
_EXAMPLE_CARDS = '[{ model = "A100", memory = "40Gi" }]'
_TABLES = {
    "machine": ("cpu", "memory", "gpus", "labels"),
    "scheduling": ("policy", "min_run_time", "backfill_wait"),
    "profiling": ("enabled", "pyroscope_url"),
    "stalls": ("warn_silent", "stop_silent", "warn_idle", "stop_idle"),
    "retention": ("history_age", "history_jobs", "log_age", "log_size", "remove_checkpoints"),
    "logs": ("limit",),
}


class Profiling(NamedTuple):
    """The `[profiling]` table, which says whether the daemon profiles itself and where it pushes the profiles."""

    enabled: bool = False
    pyroscope_url: str = ""


class Retention(NamedTuple):
    """The `[retention]` table, which limits how much history and how many logs are kept. A limit of 0 is no limit."""

    history_seconds: float = 0
    history_jobs: int = 0
    log_seconds: float = 0
    log_bytes: int = 0
    checkpoints: bool = False
    """Whether a job's checkpoints are removed with its history."""


class Settings(NamedTuple):
    """The contents of `config.toml`. None leaves a value to its default, or to discovery."""

    backend: str | None = None
    cpu_millis: int | None = None
    memory_bytes: int | None = None
    cards: tuple[Card, ...] | None = None
    labels: Mapping[str, str] = {}
    defaults: Defaults = Defaults()
    profiling: Profiling = Profiling()
    stalls: StallLimits = USUAL_STALLS
    retention: Retention = Retention()
    log_limit: int = USUAL_LOG_LIMIT


def read_settings(path: Path) -> Settings:
    """Return the settings in the file, or the defaults if there is no such file."""
    try:
        text = decode_text(path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError):
        return Settings()
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    import tomllib

    try:
        # A paste from a web page brings no-break spaces.
        return _parse_settings(tomllib.loads(text.replace("\xa0", " ")))
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(
            f'{path} is not valid TOML: {error}; write a setting as key = "value", with straight quotes'
        ) from None
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    except (RecursionError, ValueError):  # Python's own limits, which tomllib passes on.
        raise InvalidInputError(f"{path} has a value that is nested too deeply, or a number that is too long") from None


def _parse_settings(document: dict[str, Any]) -> Settings:
    _refuse_misplaced_keys(document)
    _check_table(document, "", ("backend", *_TABLES))
    tables = (_check_table(document.get(name, {}), f"{name}.", keys) for name, keys in _TABLES.items())
    machine, scheduling, profiling, stalls, retention, logs = tables
    backend = document.get("backend")
    if backend is not None and backend not in BACKENDS:
        raise InvalidInputError(f"backend: {backend!r} is not one of {', '.join(BACKENDS)}")
    return Settings(
        backend,
        parse_cpu(machine["cpu"], "machine.cpu") if "cpu" in machine else None,
        parse_memory(machine["memory"], "machine.memory") if "memory" in machine else None,
        _parse_cards(machine["gpus"]) if "gpus" in machine else None,
        _parse_labels(machine.get("labels", {})),
        _parse_defaults(scheduling),
        _parse_profiling(profiling),
        _parse_stalls(stalls),
        _parse_retention(retention),
        parse_memory(logs["limit"], "logs.limit") if "limit" in logs else USUAL_LOG_LIMIT,
    )


def _refuse_misplaced_keys(document: dict[str, Any]) -> None:
    """Raise an error for a known key in the wrong table, which is where a line added to the file's end often lands."""
    tables = {"": document} | {name: document[name] for name in _TABLES if isinstance(document.get(name), dict)}
    for found_in, table in tables.items():
        if found_in and "backend" in table:
            raise InvalidInputError("backend belongs at the top of the file, above every line in [brackets]")
        for name, keys in _TABLES.items():
            if name != found_in and (misplaced := table.keys() & keys):
                raise InvalidInputError(f"{min(misplaced)} belongs under a line that reads [{name}]")


def _parse_defaults(scheduling: dict[str, Any]) -> Defaults:
    """Parse the `[scheduling]` table, which holds the defaults for all queues."""

    def seconds(key: str, default: float) -> float:
        return parse_duration(scheduling.get(key, default), f"scheduling.{key}", allow_zero=True)

    usual, policies = Defaults(), [policy.value for policy in Policy]
    policy = scheduling.get("policy", usual.policy)
    if policy not in policies:
        hint = did_you_mean(str(policy).lower(), policies)
        raise InvalidInputError(f"scheduling.policy: {policy!r} is not one of {', '.join(policies)}{hint}")
    return Defaults(
        Policy(policy),
        seconds("min_run_time", usual.min_run_seconds),
        seconds("backfill_wait", usual.backfill_wait_seconds),
    )


def _parse_profiling(table: dict[str, Any]) -> Profiling:
    url = str(table.get("pyroscope_url", "")).strip()
    if url:
        check_pyroscope_url(url, "profiling.pyroscope_url")
    enabled = table.get("enabled", bool(url))
    if not isinstance(enabled, bool):
        raise InvalidInputError(f"profiling.enabled: {enabled!r} must be true or false, without quotes")
    return Profiling(enabled, url)


def _parse_stalls(table: dict[str, Any]) -> StallLimits:
    """Parse the `[stalls]` table, which says when a silent or idle job is warned about or stopped."""

    def limit(kind: str, usual: StallLimit) -> StallLimit:
        given = {f"{verb}_{kind}": default for verb, default in usual._asdict().items()}
        return StallLimit(
            *(parse_duration(table.get(key, given[key]), f"stalls.{key}", allow_zero=True) for key in given)
        )

    return StallLimits(limit("silent", USUAL_STALLS.silent), limit("idle", USUAL_STALLS.idle))


def _parse_retention(table: dict[str, Any]) -> Retention:
    """Parse the `[retention]` table.

    It raises for a limit of 0, which might mean keep all or keep none, and for an age with no unit. A wrong guess at
    either would delete data for good.
    """

    def age(key: str) -> float:
        if key in table and not str(table[key]).strip()[-1:].isalpha():
            raise InvalidInputError(f'retention.{key}: {table[key]!r} needs a unit, as in "30d"; or leave it out')
        return parse_duration(table[key], f"retention.{key}") if key in table else 0

    if not isinstance(checkpoints := table.get("remove_checkpoints", False), bool):
        raise InvalidInputError(f"retention.remove_checkpoints: {checkpoints!r} must be true or false, without quotes")
    return Retention(
        age("history_age"),
        parse_count(table["history_jobs"], "retention.history_jobs", least=1) if "history_jobs" in table else 0,
        age("log_age"),
        parse_memory(table["log_size"], "retention.log_size") if "log_size" in table else 0,
        checkpoints,
    )


def _parse_labels(table: object, prefix: str = "") -> dict[str, str]:
    """Parse `machine.labels`, and flatten nested tables into keys with dots."""
    if not isinstance(table, dict):
        raise InvalidInputError('machine.labels must be a table, such as { "example.com/rack" = "a1" }')
    labels: dict[str, str] = {}
    for key, value in table.items():
        if isinstance(value, dict):  # TOML reads a dot in an unquoted key as a table.
            labels |= _parse_labels(value, f"{prefix}{key}.")
        elif isinstance(value, str | int):
            labels[prefix + key] = str(value).lower() if isinstance(value, bool) else str(value)
        else:
            raise InvalidInputError(f"machine.labels: the value of {prefix + key!r} must be text in quotes")
    return labels


def _parse_cards(entries: object) -> tuple[Card, ...]:
    """Parse `machine.gpus`, the cards that are declared by hand."""
    if not isinstance(entries, list):
        raise InvalidInputError(f"machine.gpus must list the cards, such as {_EXAMPLE_CARDS}")
    cards = tuple(_parse_card(entry, index) for index, entry in enumerate(entries))
    for index, card in enumerate(cards):
        if card.id in (earlier.id for earlier in cards[:index]):
            raise InvalidInputError(
                f"machine.gpus[{index}] has the id {card.id!r} of an earlier card; give each its own"
            )
    return cards


def _parse_card(entry: object, index: int) -> Card:
    where = f"machine.gpus[{index}]"
    card = _check_table(entry, f"{where}.", ("model", "memory", "id", "numa", "slots"))
    if "memory" not in card:
        raise InvalidInputError(f"{where} needs a memory size, as in {_EXAMPLE_CARDS}")
    card_id = str(card.get("id", index)).strip()
    if not re.fullmatch(r"[\w/:-]+", card_id, re.ASCII):
        raise InvalidInputError(f"{where}.id: {card_id!r} must be one index or UUID, as `nvidia-smi -L` shows them")
    counts: dict[str, Any] = {
        key: parse_count(card[key], f"{where}.{key}", least=least)
        for key, least in (("numa", 0), ("slots", 1))
        if key in card
    }
    return Card(card_id, str(card.get("model", "GPU")), parse_memory(card["memory"], f"{where}.memory"), **counts)


def _check_table(table: object, prefix: str, known: tuple[str, ...]) -> dict[str, Any]:
    """Return the table, or raise an error if it is no table or has an unknown key."""
    if not isinstance(table, dict):
        raise InvalidInputError(f"{prefix.rstrip('.')} must be a table with the keys {', '.join(known)}")
    for key in table:
        if key not in known:
            hint = did_you_mean(key.lower(), known)
            raise InvalidInputError(f"unknown setting {prefix + key!r}{hint}; here you can set {', '.join(known)}")
    return table
