"""What a job in an image gets of a project, and what its user is told."""

import io
import os
import tarfile
from pathlib import Path

import pytest

from shunter.client import images
from shunter.client.copying import copy_to
from shunter.client.extras import Extras
from shunter.client.request import JobRequest
from shunter.model.errors import InvalidInputError
from tests.conformance.options import write


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder


def prepared(*command, snapshot=True, **settings):
    return images.with_project(JobRequest(command=command, extras=Extras(snapshot=snapshot), **settings))


def notes(request):
    return " | ".join(images.submit_notes(request, on_cluster=True))


def test_an_archive_has_what_a_clone_would_and_depends_only_on_its_content(here):
    files = ["a.py", "run.sh", "é \n.txt", "data/big", "out/.gitkeep", "out/old", ".env", "venv/pyvenv.cfg"]
    write(here, dict.fromkeys(files, "x") | {".gitignore": "data/\nout/*\n!out/.gitkeep\n.env\n"})
    (here / "run.sh").chmod(0o700)
    (here / os.fsdecode(b"latin\xe9")).touch()
    for name, place in (("inner", here / "a.py"), ("outer", here.parent), ("to-data", "data"), ("nowhere", "absent")):
        (here / name).symlink_to(place)
    os.mkfifo(here / "pipe")
    request = prepared("python", "a.py")
    with tarfile.open(fileobj=io.BytesIO(data := request.project.pack())) as archive:
        members = {each.name: each for each in archive}
    assert set(members) == {".gitignore", "a.py", "run.sh", "é \n.txt", "latin\udce9", "inner", "out"}
    assert (members["inner"].linkname, members["run.sh"].mode, members["out"].isdir()) == ("a.py", 0o755, True)
    assert request.project.absent_folders() == ["data", "out", "outer", "to-data"]
    os.utime(here / "a.py", (1, 1))
    assert prepared().project.pack() == data
    write(here, {"a.py": "y"})
    assert prepared().project.pack() != data


def test_the_user_is_told_of_files_that_the_job_will_lack(here):
    write(here, {"train.py": "", "data/a.csv": "", ".gitignore": "data/"})
    assert "names your file train.py; unless" in notes(prepared("sh", "-c", "python train.py", snapshot=False))
    assert notes(prepared("python", "-m", "data", snapshot=False)) == ""
    lacking = notes(prepared("python", "train.py", "--csv=data/a.csv"))
    assert all(each in lacking for each in ("leaves out data/", "names data/a.csv", "add --checkpoint-claim"))
    assert notes(prepared("python", "train.py", "data/a.csv", volumes=["claim:d:/shunter/project/data"])) == ""
    assert prepared("python", f"--config={here}/train.py").command[1] == "--config=/shunter/project/train.py"


def test_packages_come_from_the_projects_own_file_unless_another_is_named(here):
    write(here, {"pyproject.toml": "[project]\ndependencies = ['rich>=1', 'Shunter[tune]', 'shunter-x']", "src/a": ""})
    assert prepared().packages == ["rich>=1", "shunter-x"]
    assert images.python_path(prepared().project)[-2:] == ("/shunter/project/src", "/shunter/project")
    write(here, {"requirements.txt": "rich\n", "empty.txt": "# none\n", "bare.TOML": "[tool.x]", "bad.toml": "["})
    assert (prepared().packages, prepared().requirements_file) == ((), "/shunter/project/requirements.txt")
    assert "installs the packages in requirements.txt" in notes(prepared())
    for other in ({"requirements": "none"}, {"requirements": "empty.txt"}, {"packages": ["own"]}, {"snapshot": False}):
        assert prepared(**other).requirements_file == ""
    for name, complaint in [
        ("absent", "No such file"),
        ("bare.TOML", "no `dependencies`"),
        ("bad.toml", "not valid TOML"),
    ]:
        with pytest.raises(InvalidInputError, match=complaint):
            prepared(requirements=name)
    with pytest.raises(InvalidInputError, match="add --snapshot"):
        prepared(requirements="requirements.txt", snapshot=False)


@pytest.mark.parametrize(
    ("path", "local", "result"),
    [
        ("out", "new", "new/a"),
        ("out", "old", "old/out/a"),
        ("out/.", "old", "old/a"),
        ("", "old", "old/a"),
        ("out", "x/y/", "x/y/out/a"),
    ],
)
def test_a_copy_lands_where_cp_would_put_it(here, path, local, result):
    write(here, {"old/kept": "kept"})
    copy_to(local, path, lambda target: write(target, {"a": "copied"}))
    assert {str(each): each.read_text() for each in Path().rglob("*") if each.is_file()} == {
        "old/kept": "kept",
        result: "copied",
    }


def test_a_copy_that_breaks_off_replaces_nothing(here):
    def fetch(target):
        target.write_text("half")
        raise KeyboardInterrupt

    write(here, {"model": "whole"})
    with pytest.raises(KeyboardInterrupt):
        copy_to("model", "model", fetch)
    assert [(each.name, each.read_text()) for each in here.iterdir()] == [("model", "whole")]
