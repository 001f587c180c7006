"""`config.toml`."""

import codecs
from pathlib import Path
from typing import Any, NamedTuple

from shunter.model.errors import InvalidInputError, did_you_mean
from shunter.model.resources import Card
from shunter.model.units import parse_cpu, parse_memory

BACKENDS = ("local", "container", "kubernetes")


class Settings(NamedTuple):
    """None leaves a value to its default, or to discovery."""

    backend: str | None = None
    cpu_millis: int | None = None
    memory_bytes: int | None = None
    cards: tuple[Card, ...] | None = None


def read_settings(path: Path) -> Settings:
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return Settings()
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    import tomllib

    try:
        return _settings(tomllib.loads(_text(data)))
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(
            f'{path} is not valid TOML: {error}; write a setting as key = "value", with straight quotes'
        ) from None
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None


def _text(data: bytes) -> str:
    """Editors add byte order marks, PowerShell writes UTF-16, and a paste brings no-break spaces."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")


def _settings(document: dict[str, Any]) -> Settings:
    if misplaced := document.keys() & {"cpu", "memory", "gpus"}:
        raise InvalidInputError(f"{min(misplaced)} belongs under a line that reads [machine]")
    _check_table(document, "", ("backend", "machine"))
    machine = _check_table(document.get("machine", {}), "machine.", ("cpu", "memory", "gpus"))
    backend = document.get("backend")
    if backend is not None and backend not in BACKENDS:
        raise InvalidInputError(f"backend: {backend!r} is not one of {', '.join(BACKENDS)}")
    return Settings(
        backend,
        parse_cpu(machine["cpu"], "machine.cpu") if "cpu" in machine else None,
        parse_memory(machine["memory"], "machine.memory") if "memory" in machine else None,
        _cards(machine["gpus"]) if "gpus" in machine else None,
    )


def _cards(entries: object) -> tuple[Card, ...]:
    example = '[{ model = "A100", memory = "40Gi" }]'
    if not isinstance(entries, list):
        raise InvalidInputError(f"machine.gpus must list the cards, such as {example}")
    cards = []
    for index, entry in enumerate(entries):
        where = f"machine.gpus[{index}]"
        card = _check_table(entry, f"{where}.", ("model", "memory", "id"))
        if "memory" not in card:
            raise InvalidInputError(f"{where} needs a memory, as in {example}")
        memory = parse_memory(card["memory"], f"{where}.memory")
        cards.append(Card(str(card.get("id", index)), str(card.get("model", "GPU")), memory))
        if cards[-1].id in (earlier.id for earlier in cards[:-1]):
            raise InvalidInputError(f"{where} has the id {cards[-1].id!r} of an earlier card; give each its own")
    return tuple(cards)


def _check_table(table: object, prefix: str, known: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InvalidInputError(f"{prefix.rstrip('.')} must be a table with the keys {', '.join(known)}")
    for key in table:
        if key not in known:
            hint = did_you_mean(key.lower(), known)
            raise InvalidInputError(f"unknown setting {prefix + key!r}{hint}; here you can set {', '.join(known)}")
    return table
