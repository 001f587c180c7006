"""Reads Kueue's annotations on a pod template that ask for a topology, with its slices and groups."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from shunter.manifests.k8s.meta import check_key, read_label_key
from shunter.manifests.parsing.fields import Field, near_miss
from shunter.model.constraints import TopologyRequest
from shunter.model.job import Role

_PREFIX = "kueue.x-k8s.io/podset-"
_REQUIRED, _PREFERRED, _UNCONSTRAINED = _MODES = tuple(
    f"{_PREFIX}{mode}-topology" for mode in ("required", "preferred", "unconstrained")
)
_GROUP, _SLICE_LEVEL, _SLICE_SIZE, _LAYERS = _OTHERS = tuple(
    _PREFIX + name
    for name in ("group-name", "slice-required-topology", "slice-size", "slice-required-topology-constraints")
)
_MOST_LAYERS = 3


class _Layer(msgspec.Struct, forbid_unknown_fields=True):
    topology: str
    size: int


def read_topology(annotations: Field, replicas: int, slice_size: int = 0) -> TopologyRequest | None:
    """Read a role's topology request, or return None if it makes none. `slice_size` is the kind's default, if any."""
    given = {key: annotations.peek(key) for key in annotations.names() if key.startswith(_PREFIX)}
    if not given:
        return None
    request = None
    for key, field in given.items():
        if key not in _MODES:
            if key not in _OTHERS:
                names = tuple(each.removeprefix(_PREFIX) for each in (*_MODES, *_OTHERS))
                field.warn(f"ignored: unknown annotation{near_miss(key.removeprefix(_PREFIX), names)}")
        elif request:
            field.error(f"cannot be combined with {_PREFIX}{request.mode}-topology")
        elif key != _UNCONSTRAINED:
            request = TopologyRequest("required" if key == _REQUIRED else "preferred", read_label_key(field))
        elif field.choice("false", "true") == "true":
            request = TopologyRequest("unconstrained")
    if slices := _read_slices(annotations, replicas, slice_size):
        request = replace(request or TopologyRequest("unconstrained"), slices=slices)
    if group := annotations.peek(_GROUP).text():
        if request is None:
            annotations.peek(_GROUP).error(f"needs {_REQUIRED} or {_PREFERRED} beside it")
        request = request and replace(request, group=group)
    return request


def _read_slices(annotations: Field, replicas: int, default_size: int) -> tuple[tuple[str, int], ...]:
    """Read the level and the size of each kind of slice, and check that each size divides the one before it."""
    level, size, layers = map(annotations.peek, (_SLICE_LEVEL, _SLICE_SIZE, _LAYERS))
    slices, blamed = [], layers or size or level
    if layers and (level or size):
        layers.error(f"cannot be combined with {_SLICE_LEVEL} or {_SLICE_SIZE}")
    elif layers:
        slices = _read_layers(layers)
    elif size and not level:
        size.error(f"needs {_SLICE_LEVEL} beside it")
    elif size and not (size.text().isascii() and size.text().isdecimal() and len(size.text()) < 10):
        size.error(f"must be a whole number, not {size.shown}")
    elif level and not (size or default_size):
        level.error(f"needs {_SLICE_SIZE} beside it")
    elif level:
        slices = [(read_label_key(level), int(size.text()) if size else default_size)]
    # A pod of a group is read alone, so its count is not known.
    whole = replicas if replicas > 1 else 0
    for _, count in slices:
        if count < 1 or whole % count:
            blamed.error(
                f"a slice must have 1 pod or more, and divide the {whole or 'group of'} pods; {count} does not"
            )
            return ()
        whole = count
    return tuple(slices)


def _read_layers(field: Field) -> list[tuple[str, int]]:
    try:
        layers = msgspec.json.decode(field.text(), type=list[_Layer])
    except msgspec.DecodeError as error:
        field.error(f'must be JSON such as [{{"topology": "example.com/rack", "size": 8}}]: {error}')
        return []
    if not 1 <= len({each.topology for each in layers}) == len(layers) <= _MOST_LAYERS:
        field.error(f"must list from 1 to {_MOST_LAYERS} different levels")
    return [(check_key(field, each.topology), each.size) for each in layers]


def check_groups(root: Field, roles: Sequence[Role]) -> None:
    """Report each group of roles that is not one leader and one set of workers, with the same topology request."""
    groups: dict[str, list[tuple[Role, TopologyRequest]]] = {}
    for role in roles:
        if (asked := role.constraints.topology) and asked.group:
            groups.setdefault(asked.group, []).append((role, asked))
    for name, members in groups.items():
        subject = f"the roles with {_GROUP}: {name} ({', '.join(role.name for role, _ in members)})"
        if len(members) > 2 or (len(members) == 2 and all(role.replicas > 1 for role, _ in members)):
            root["spec"].error(f"{subject} must be two, of which one has a single pod")
        elif len({(asked.mode, asked.level) for _, asked in members}) > 1:
            root["spec"].error(f"{subject} must ask for the same topology")
