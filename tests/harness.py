"""Drives a real Shunter home, with its daemon and jobs, as a user would."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
SHUNTER = str(Path(sys.executable).with_name("shunter"))
PATIENCE = 60
ROOMY = "[machine]\ncpu = 64\nmemory = '64Gi'\ngpus = []\n"
GRPC_FORKS = "GRPC_ENABLE_FORK_SUPPORT"
_numbers = itertools.count()

# Scripts given to `Shunter.python` can call this to hold still until the test lets them go.
GATE = """
import os, sys, time
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def until(condition, what="the condition"):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Shunter:
    def __init__(self, home, folder, config=ROOMY):
        self.home, self.folder = home, folder
        self.namespace = None
        if config is not None:
            self.configure(config)

    @property
    def env(self):
        as_a_user_has_it = {name: value for name, value in os.environ.items() if name != GRPC_FORKS}
        return as_a_user_has_it | {"SHUNTER_HOME": str(self.home)}

    def configure(self, text):
        self.home.mkdir(parents=True, exist_ok=True)
        (self.home / "config.toml").write_text(text)

    def command(self, *arguments):
        return [SHUNTER, *(["-n", self.namespace] if self.namespace else []), *arguments]

    def __call__(self, *arguments, code=0, env=None, text=True, **options):
        environ = self.env | (env or {})
        result = subprocess.run(
            self.command(*arguments),
            capture_output=True,
            text=text,
            env=environ,
            cwd=self.folder,
            timeout=120,
            **options,
        )
        assert code is None or result.returncode == code, f"{result.stdout}\n{result.stderr}"
        return result

    def popen(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(self.command(*arguments), text=True, env=self.env, cwd=self.folder, **pipes)

    def json(self, *arguments):
        return json.loads(self(*arguments, "-o", "json").stdout)

    def python(self, source):
        """The tail of a `run` command that runs this script."""
        path = self.folder / f"script{next(_numbers)}.py"
        path.write_text(GATE + textwrap.dedent(source))
        return "--", sys.executable, path.name

    def gated(self, gate="go"):
        return self.python(f"wait_for({gate!r})")

    def open(self, gate="go"):
        (self.folder / gate).touch()

    def start(self, *arguments, env=None):
        return self("run", "--detach", *arguments, env=env).stdout.strip()

    def status(self, name):
        return self.json("status", name)

    def reach(self, name, *states):
        return until(lambda: (job := self.status(name))["state"] in states and job, f"{name} to be {states}")

    def finish(self, name):
        return json.loads(self("wait", name, "-o", "json", code=None).stdout)

    def logs(self, name, *options):
        return self("logs", name, *options).stdout

    def see(self, name, text, *options):
        return until(lambda: text in (log := self.logs(name, *options)) and log, f"{text!r} in the log")

    def daemon_pid(self):
        return self.json("daemon", "status")["pid"]

    def kill_daemon(self):
        pid = self.daemon_pid()
        os.kill(pid, signal.SIGKILL)
        until(lambda: not is_alive(pid))

    def cancel_all(self):
        if unfinished := [job["name"] for job in self.json("jobs") if job["ended_at"] is None]:
            if any(name.rpartition("-")[2].isdecimal() for name in unfinished):
                unfinished += [study["name"] for study in self.json("studies")]
            self("cancel", "--force", *unfinished, code=None)

    def shut_down(self):
        if (self.home / "shunter.db").exists():
            self.configure(ROOMY)
            with contextlib.suppress(AssertionError):  # Some tests damage the home on purpose.
                self.cancel_all()
        self("daemon", "stop", code=None)
