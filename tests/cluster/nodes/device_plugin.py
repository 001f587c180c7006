"""A device plugin for a real kubelet. It has no cards, and hands out what HAMi's would: see `hami.allocate`."""

import contextlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from google.protobuf import empty_pb2, unknown_fields

from tests.cluster import hami
from tests.cluster.harness import name_of


class DevicePlugin:
    def __init__(self, kube, node, folder, cards):
        """`folder` is the kubelet's `device-plugins`."""
        self._kube, self._node, self._folder, self._cards = kube, node, folder, cards
        self._stopped, self._server = threading.Event(), grpc.server(ThreadPoolExecutor(4))

    def __enter__(self):
        methods = {
            "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list),
            "Allocate": grpc.unary_unary_rpc_method_handler(self._allocate),
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)])
        self._server.add_insecure_port(f"unix:{self._folder}/cards.sock")
        self._server.start()
        with grpc.insecure_channel(
            f"unix:{self._folder}/kubelet.sock", [("grpc.default_authority", "localhost")]
        ) as to:
            to.unary_unary("/v1beta1.Registration/Register")(_message("v1beta1", "cards.sock", hami.GPU), timeout=60)
        self._annotate(json.dumps(self._cards))
        slots = str(sum(card["count"] for card in self._cards))
        self._kube.wait("Node", self._node, lambda node: node["status"]["allocatable"].get(hami.GPU) == slots)
        return self

    def __exit__(self, *_):
        self._annotate(None)
        self._stopped.set()
        self._server.stop(1).wait()

    def _annotate(self, cards):
        self._kube.patch("Node", self._node, {"metadata": {"annotations": {hami.REGISTER: cards}}})

    def _list(self, *_):
        slots = (f"{card['id']}-{slot}" for card in self._cards for slot in range(card["count"]))
        yield b"".join(_message(_message(slot, "Healthy")) for slot in slots)
        self._stopped.wait()

    def _allocate(self, request, _):
        answers = []
        for container in _values(request):
            variables, _ = hami.allocate(self._kube, self._node, len(_values(container)))
            answers.append(_message(b"".join(_message(_message(*entry)) for entry in variables.items())))
        return b"".join(answers)


def _message(*fields):
    """Protobuf, with these strings or messages as its first fields. Joining two repeats their fields."""
    encoded = b""
    for number, field in enumerate(fields, 1):
        data = field.encode() if isinstance(field, str) else field
        assert len(data) < 2**14
        length = [len(data)] if len(data) < 128 else [len(data) & 127 | 128, len(data) >> 7]
        encoded += bytes([number << 3 | 2, *length]) + data
    return encoded


def _values(message):
    return [field.data for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))]


@contextlib.contextmanager
def on_every_node(cluster):
    """One card of 24,000 MiB on each node."""
    with contextlib.ExitStack() as stack:
        for node in map(name_of, cluster.list("Node")):
            folder = Path(os.environ["TEST_KUBECONFIG"]).parent / f"nodes/{node}/lib/kubelet/device-plugins"
            if not folder.is_dir():
                pytest.skip(f"A DEVICE PLUGIN NEEDS THE RIG'S KUBELETS, and there is no {folder}")
            stack.enter_context(DevicePlugin(cluster, node, folder, hami.cards_of(node, memory=24000)))
        yield
