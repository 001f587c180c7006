"""Builds the package from the working tree, and installs it as a user would. `make test-install` runs these."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import uv

from tests.harness import ROOT, Shunter


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
    return result.stdout


class User(Shunter):
    """Has one virtual environment, which is not activated, and a folder outside the checkout."""

    def __init__(self, folder, python, installer):
        super().__init__(folder / "home", folder)
        self.python_path, self.installer = folder / "my env/bin/python", installer
        (folder / "bin").mkdir()
        (folder / "bin/uv").symlink_to(uv.find_uv_bin())
        self.shell(*((python, "-m") if installer == "pip" else ("uv",)), "venv", *self._for(python), "my env")

    @property
    def env(self):
        inherited = {name: value for name, value in super().env.items() if not name.startswith(("PYTHON", "KUBE"))}
        return inherited | {
            "PATH": f"{self.folder}/bin:{os.defpath}",
            "PIP_COMPILE": "0",
            "KUBECONFIG": str(self.folder / "kubeconfig"),
            "DOCKER_HOST": f"unix://{self.folder}/engine.sock",
        }

    def _for(self, python):
        return ("--python", python) if self.installer == "uv" else ()

    def command(self, *arguments):
        return [self.python_path.with_name("shunter"), *arguments]

    def shell(self, *command):
        return run(*command, env=self.env, cwd=self.folder)

    def install(self, *arguments):
        program = (self.python_path, "-m") if self.installer == "pip" else ("uv",)
        self.shell(*program, "pip", "install", *self._for(self.python_path), *arguments)

    def follow_advice(self, extra, output):
        """Runs the command that a refusal names."""
        assert "Traceback" not in output
        (command,) = set(re.findall(rf"needs Shunter's extra `{extra}`; run `([^`]+)`", output))
        self.shell("sh", "-c", command)


@pytest.fixture
def new_user(tmp_path_factory):
    made = []

    def make(python, installer, *requirements):
        made.append(user := User(tmp_path_factory.mktemp("user"), python, installer))
        user.install(*requirements)
        return user

    yield make
    for user in made:
        if user.command()[0].exists():
            user.shut_down()


@pytest.fixture(scope="session")
def oldest(request):
    return os.path.abspath(request.config.getoption("--oldest-python") or pytest.fail("needs --oldest-python FILE"))


@pytest.fixture(scope="session")
def newest():
    return os.path.realpath(sys.executable)


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree as a commit, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for step in (("init",), ("add", "."), ("commit", "--no-verify", "-m", "The working tree")):
        run(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def built(repository, tmp_path_factory):
    """The wheel is built from the sdist, so it lacks whatever that does."""
    folder = tmp_path_factory.mktemp("dist")
    run(uv.find_uv_bin(), "build", "--python", sys.executable, "--out-dir", folder, repository)
    return folder


@pytest.fixture(scope="session")
def wheel(built):
    (found,) = built.glob("*.whl")
    return found
