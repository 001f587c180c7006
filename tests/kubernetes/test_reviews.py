"""The webhooks' server, called directly."""

import asyncio
import io
import json
import socket
import time

import aiohttp

from shunter.kubernetes.install.endpoint import VALIDATE
from shunter.kubernetes.webhooks.certificates import renewed
from shunter.kubernetes.webhooks.reviews import Verdict
from shunter.kubernetes.webhooks.server import Server


def test_a_review_that_is_too_large_or_no_text_is_refused():
    review = json.dumps({"request": {"uid": "u", "kind": {"group": "", "version": "v1", "kind": "Pod"}, "object": {}}})
    bodies = [review.ljust(2**23 - 1), review.ljust(2**23 + 1), review.replace('"u"', '"\xff"')]

    async def allow(request):
        return Verdict()

    async def statuses(port):
        server = Server(allow, allow, allow, allow)
        server.present(renewed(None, ["localhost"], time.time(), 900).served)
        async with server.listening(f"127.0.0.1:{port}"), aiohttp.ClientSession() as session:
            url = f"https://127.0.0.1:{port}{VALIDATE}"
            return [(await session.post(url, data=io.BytesIO(it.encode("latin-1")), ssl=False)).status for it in bodies]

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert asyncio.run(statuses(port)) == [200, 413, 400]
