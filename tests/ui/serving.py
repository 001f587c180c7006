"""A real `shunter ui`, and its API as a script would use it."""

import json
import subprocess
import urllib.error
import urllib.request
from urllib.parse import quote

import jsonschema

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Ui:
    def __init__(self, command, env, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=env, text=True, **pipes, **options)
        self.link = self.process.stdout.readline().strip()
        assert self.link, self.process.stderr.read()
        self.url, self.token = self.link.split("/#token=")
        self.port = int(self.url.rpartition(":")[2])
        self.description = json.loads(self.request("/openapi.json")[2])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        assert "Traceback" not in self.process.communicate()[1]

    def request(self, path, method="GET", **headers):
        """The status, headers and body. A header that is None is not sent."""
        given = {"Authorization": f"Bearer {self.token}"} | {k.replace("_", "-"): v for k, v in headers.items()}
        request = urllib.request.Request(self.url + path, None, {k: v for k, v in given.items() if v}, method=method)
        try:
            answer = _OPENER.open(request, timeout=60)
        except urllib.error.HTTPError as refusal:
            answer = refusal
        with answer:
            return answer.status, answer.headers, answer.read()

    def ask(self, operation, status=200, **given):
        """Builds the request from the OpenAPI description, and holds the answer to it."""
        ((path, described),) = (
            (path, each["get"])
            for path, each in self.description["paths"].items()
            if each["get"]["operationId"] == operation
        )
        places = {each["name"]: each["in"] for each in described["parameters"]}
        given = {name: quote(str(value), safe="") for name, value in given.items()}
        query = "&".join(f"{name}={value}" for name, value in given.items() if places[name] == "query")
        found, _, body = self.request(f"{path.format_map(given)}?{query}")
        assert status in (None, found), body
        answer = json.loads(body)
        schema = described["responses"][str(found)]["content"]["application/json"]["schema"]
        components = {"schemas": {k: _closed(v) for k, v in self.description["components"]["schemas"].items()}}
        jsonschema.Draft202012Validator(schema | {"components": components}).validate(answer)
        return answer


def _closed(schema):
    """So that a field which the description lacks is found."""
    return schema | {"additionalProperties": False} if "properties" in schema else schema
