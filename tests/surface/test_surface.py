"""What users build on is written down in surface.txt, so that it changes only on purpose."""

import os
from pathlib import Path

import pytest

from tests.surface import interfaces, observed

FILE = Path(__file__).with_name("surface.txt")
UPDATE = "pytest tests/surface --update-surface"
HEADING = f"# Shunter's public surface. `{UPDATE}` writes this file.\n"


def written(tree, depth=0):
    return "".join("\n" * (not depth) + f"{'  ' * depth}{line}\n{written(tree[line], depth + 1)}" for line in tree)


def facts(text):
    """Each line, with the lines that it is indented under."""
    found, path = set(), ()
    for line in text.splitlines():
        if line.strip() and not line.startswith("#"):
            found.add(path := (*path[: (len(line) - len(line.lstrip())) // 2], line.strip()))
    return found


def complaint(pinned, present):
    before, now = facts(pinned), facts(present)
    gone = {path for path in before - now if path[:-1] in now or len(path) == 1}
    new = {path for path in now - before if path[:-1] in before or len(path) == 1}
    listed = "".join(f"\n  {'-' if path in gone else '+'} {' > '.join(path)}" for path in sorted(gone | new))
    if gone or any(path[-1].endswith(interfaces.REQUIRED) for path in new):
        return f"This would break users:{listed}\nKeep the old form working. If the break is meant, run `{UPDATE}`."
    return new and f"The public surface has grown:{listed}\nMake that private, or run `{UPDATE}`."


def test_the_public_surface_is_the_one_that_is_written_down(alone, request, monkeypatch):
    for name in os.environ.keys() - {"PATH", "HOME", "TMPDIR", "SHUNTER_HOME", "LD_LIBRARY_PATH"}:
        monkeypatch.delenv(name)  # Or a variable that the caller has would hide the job's.
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    alone.configure(observed.MACHINE)
    shapes = interfaces.Shapes()
    tree = {
        "Python": interfaces.python(),
        "Commands": interfaces.commands(),
        "Settings": interfaces.settings(alone.folder / "settings.toml"),
        "Variables": observed.job_variables(alone),
        "Output of -o json": observed.json_outputs(alone, shapes),
        "Metrics": observed.metrics(alone),
        "Routes": interfaces.routes(shapes),
    }
    present = HEADING + written(tree | {"JSON": dict(sorted(shapes.tree.items()))})
    if request.config.getoption("--update-surface"):
        FILE.write_text(present)
    if message := complaint(FILE.read_text(), present):
        pytest.fail(message, pytrace=False)


PINNED = "run\n  --name VALUE\n    by default a\n  --cpu VALUE\n"


@pytest.mark.parametrize(
    ("present", "start"),
    [
        ("run\n  --cpu VALUE\n", "This would break users:\n  - run > --name VALUE\nKeep"),
        (
            PINNED.replace("default a", "default b"),
            "This would break users:\n  - run > --name VALUE > by default a\n  +",
        ),
        (PINNED + "  --gpus VALUE (required)\n", "This would break users:\n  + run > --gpus VALUE (required)\n"),
        (PINNED + "  --gpus VALUE\n", "The public surface has grown:\n  + run > --gpus VALUE\nMake"),
        (PINNED + "logs\n  NAME (required)\n", "The public surface has grown:\n  + logs\nMake"),
    ],
)
def test_a_break_is_told_from_an_addition(present, start):
    assert complaint(PINNED, present).startswith(start)
