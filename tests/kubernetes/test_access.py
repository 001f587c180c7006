"""Finding a kubeconfig, and what is said of a bad one."""

import os
import subprocess
import sys

import pytest

from shunter.kubernetes.access import find_access
from shunter.model.errors import ShunterError

CONFIG = """
current-context: one
contexts:
- {name: one, context: {cluster: c, user: u, namespace: team}}
- {name: two, context: {cluster: c}}
clusters: [{name: c, cluster: {server: "https://127.0.0.1:1/prefix/"}}]
users: [{name: u, user: {token: secret}}]
"""


def access_by(tmp_path, text, context=None):
    (tmp_path / "config").write_text(text)
    return find_access(str(tmp_path / "config"), context)


def test_files_are_merged_as_kubectl_merges_them(tmp_path, monkeypatch):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/token").write_text("from-file\n")
    (tmp_path / "first/config").write_text("users: [{name: u, user: {tokenFile: token}}]\nclusters: null")
    (tmp_path / "second").write_bytes(CONFIG.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(str(tmp_path / name) for name in ("first/config", "no", "second")))
    access = find_access()
    access.credentials.refresh()
    assert (access.server, access.namespace) == ("https://127.0.0.1:1/prefix", "team")
    assert access.credentials.authorization == "Bearer from-file"
    other = find_access(context="two")
    assert (other.namespace, other.credentials.authorization) == ("default", "")


@pytest.mark.parametrize(
    ("text", "context", "said"),
    [
        (CONFIG, "twoo", "has no context 'twoo' (did you mean 'two'?); its contexts are: one, two"),
        ("", None, "has no current context; its contexts are: none"),
        ("a: b\nc: [", None, "is not valid YAML, at line 2"),
        ("words", None, "is not a kubeconfig"),
        (CONFIG.replace("name: u,", "name: v,"), None, "lacks 'u'"),
        (CONFIG.replace("https://", ""), None, "does not start with https://"),
        (CONFIG.replace("token: secret", "client-certificate: me.crt"), None, "me.crt does not exist"),
        (CONFIG.replace("token: secret", "client-certificate-data: AAAA, client-key-data: AAAA"), None, "cannot use"),
        (CONFIG.replace("token: secret", "auth-provider: {name: gcp}"), None, "change it to an exec plugin"),
        (
            CONFIG.replace("token: secret", "exec: {apiVersion: v1, command: ./none, installHint: Install it.}"),
            None,
            "none: No such file or directory. Install it.",
        ),
        (
            CONFIG.replace(
                "token: secret", "exec: {apiVersion: v1, command: sh, args: [-c, 'echo log in >&2; exit 3']}"
            ),
            None,
            "exited with 3: log in",
        ),
    ],
)
def test_a_bad_kubeconfig_gets_one_line(tmp_path, text, context, said):
    with pytest.raises(ShunterError) as caught:
        access_by(tmp_path, text, context).credentials.refresh()
    assert said in str(caught.value) and "\n" not in str(caught.value) and "secret" not in str(caught.value)


def test_no_kubeconfig(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ShunterError, match=f"there is no kubeconfig at {tmp_path}/.kube/config; set KUBECONFIG"):
        find_access()


@pytest.mark.parametrize(
    ("host", "proxied"), [("127.0.0.1", False), ("10.1.2.3", False), ("a.inner.test", False), ("outer.test", True)]
)
def test_the_proxy_is_chosen_as_kubectl_chooses_it(tmp_path, monkeypatch, host, proxied):
    monkeypatch.setenv("https_proxy", "127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", "10.0.0.0/8, .inner.test")
    assert access_by(tmp_path, CONFIG.replace("127.0.0.1", host)).proxy == (
        "http://127.0.0.1:3128" if proxied else None
    )


def python(code):
    return subprocess.run([sys.executable, "-c", f"import sys; {code}"], capture_output=True, text=True)


def test_a_missing_extra_names_its_install_command():
    error = python("sys.modules['lightkube'] = None; import shunter.kubernetes.blocking").stderr.splitlines()[-1]
    assert "UnavailableError" in error and "pip install 'shunter[kubernetes]'" in error


def test_the_blocking_client_does_not_load_the_operators_library():
    assert python("import shunter.kubernetes.blocking; print('aiohttp' in sys.modules)").stdout == "False\n"
