"""What has changed since a class or a module was defined, which running its source again would lose."""

import argparse
import ast
import dataclasses
import enum
import io
import pickle
from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from shunter.sdk.shipping.source import Definition, Source
from shunter.sdk.shipping.statements import members_with_code, wrapped_layers

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset)
_DEEPEST_PLAIN_DATA = 8


def is_plain(value: Any, depth: int = 0) -> bool:
    """Numbers, text, paths, and containers of those: data whose copy is as good as itself."""
    if type(value) in _ATOMS or isinstance(value, PurePath):
        return True
    if depth > _DEEPEST_PLAIN_DATA or type(value) not in (dict, *_CONTAINERS):
        return False
    return all(is_plain(item, depth + 1) for item in (value.items() if type(value) is dict else value))


def class_attributes(cls: type, definition: ast.AST, module_globals: dict[str, Any]) -> dict[str, object]:
    """Attributes as they are now, since `Config.lr = 0.1` often follows the class statement."""
    in_body = set(_names_bound(getattr(definition, "body", ())))

    def may_have_changed(name: str, value: Any) -> bool:
        if isinstance(value, FunctionType):
            inner = wrapped_layers(value)[-1]
            if not isinstance(inner, FunctionType) or inner.__code__.co_qualname.startswith(f"{cls.__qualname__}."):
                return False
            generated = inner.__globals__ is not module_globals or inner.__code__.co_filename == "<string>"
            return name in in_body or not generated
        if isinstance(value, type):
            return not name.startswith("_") and value.__qualname__ != f"{cls.__qualname__}.{name}"
        if name.startswith("__") or hasattr(type(value), "__get__"):
            return False
        if name in in_body:
            return _can_pickle(value)  # If not, the body will make it again.
        return not name.startswith("_") or is_plain(value)  # If not, it is some library's bookkeeping.

    attributes = {} if isinstance(cls, enum.EnumType) else vars(cls)
    return {name: value for name, value in attributes.items() if may_have_changed(name, value)}


def plain_defaults(made: object) -> Iterator[tuple[str | None, dict[int | str, object]]]:
    """The defaults of a function, or of each method, which were computed from values that may since have changed."""
    members = members_with_code(made) if isinstance(made, type) else [(None, wrapped_layers(made)[-1])]
    for name, function in members:
        if isinstance(function, FunctionType):
            defaults: dict[int | str, object] = dict(enumerate(function.__defaults__ or ()))
            defaults.update((function.__kwdefaults__ or {}).items())
            if plain := {key: value for key, value in defaults.items() if is_plain(value)}:
                yield name, plain


def module_data(module: ModuleType, source: Source, assigned: Collection[str], skip: Collection[str]) -> dict[str, Any]:
    """The settings of a module that its own source does not explain.

    `assigned` has the attribute names that the submitting code assigns to. Whatever the module computes, such
    as a device or a pid, is left for the job to compute again.
    """
    literals: dict[str, list[object]] = {}
    computed: set[str] = set()
    for node in source.module_statements():
        value = _literal_assigned(node)
        for name in _names_bound([node]):
            if value:
                literals.setdefault(name, []).extend(value)
            else:
                computed.add(name)
    found: dict[str, Any] = {}
    for name, value in vars(module).items():
        if name.startswith("__") or name in skip:
            continue
        if is_plain(value):
            differs = name in literals and name not in computed and repr(value) not in map(repr, literals[name])
            # A private flag such as `_initialised` speaks of state that is not being shipped.
            if (differs and not name.startswith("_")) or name in assigned:
                found[name] = ("value", value)
        elif _is_settings_object(value):
            found[name] = ("fields", {key: field for key, field in vars(value).items() if is_plain(field)})
    return found


def attributes_assigned(sources: Iterable[Source]) -> set[str]:
    """Every `x` of `something.x = ...` and of `something.x[key] = ...`."""
    names = set()
    for node in (node for source in sources for node in ast.walk(source.tree)):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            target: ast.expr = node
            while isinstance(target, ast.Subscript):
                target = target.value
            if isinstance(target, ast.Attribute):
                names.add(target.attr)
    return names


def names_read_from(variables: Collection[str], sources: Iterable[Source]) -> dict[str, str]:
    """Module-level names whose values come from one of these environment variables, each with its variable."""
    found: dict[str, str] = {}
    for source in reversed(list(sources)):
        for statement in reversed(source.module_statements()):
            is_branch = isinstance(statement, ast.If)
            if not isinstance(statement, ast.If | ast.Assign | ast.AnnAssign | ast.FunctionDef):
                continue
            nodes = list(ast.walk(statement.test if isinstance(statement, ast.If) else statement))
            reads_environ = any(getattr(n, "attr", getattr(n, "id", "")) in ("environ", "getenv") for n in nodes)
            causes = [n.value for n in nodes if reads_environ and isinstance(n, ast.Constant) and n.value in variables]
            causes += [found[node.id] for node in nodes if isinstance(node, ast.Name) and node.id in found]
            if causes:
                inside = [node for node in ast.walk(statement) if isinstance(node, ast.stmt)]
                found |= dict.fromkeys(_names_bound(inside if is_branch else [statement]), str(causes[0]))
    return found


def _literal_assigned(node: ast.stmt) -> list[object]:
    """The value of `name = <literal>` in a list, or an empty list for any other statement."""
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        try:
            return [ast.literal_eval(node.value)] if all(isinstance(each, ast.Name) for each in targets) else []
        except (ValueError, TypeError):
            return []
    return []


def _names_bound(statements: Iterable[ast.stmt]) -> Iterator[str]:
    for node in statements:
        if isinstance(node, Definition):
            yield node.name
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            stored = (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))
            yield from (inner.id for inner in stored if isinstance(inner.ctx, ast.Store))


def _is_settings_object(value: object) -> bool:
    is_record = isinstance(value, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(value)
    return is_record and not isinstance(value, type) and hasattr(value, "__dict__")


def _can_pickle(value: object) -> bool:
    class Trial(pickle.Pickler):
        def persistent_id(self, obj: object) -> int | None:
            return id(obj) if isinstance(obj, type | FunctionType | ModuleType) else None

    try:
        Trial(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True
