import pytest

from tests.packaging.uses import EXTRAS, imports_all_of, main_job

pytestmark = pytest.mark.timeout(900)


def mend(user, extra):
    outputs = EXTRAS[extra].refusals(user)
    for output in outputs:
        assert f"extra `{extra}`" in output and "Traceback" not in output, output
    user.follow_advice(extra, "".join(outputs))
    EXTRAS[extra].prove(user)


def test_the_wheel_on_the_oldest_python(new_user, oldest, wheel):
    user = new_user(oldest, "pip", wheel)
    main_job(user)
    mend(user, "container")
    user.install(f"{wheel}[all]")
    user("daemon", "stop")
    main_job(user)
    imports_all_of(user, "shunter")


def test_a_git_url_on_the_newest_python(new_user, newest, repository):
    user = new_user(newest, "pip", f"git+{repository.as_uri()}")
    main_job(user)
    mend(user, "profile")
    user.install(f"shunter[all] @ git+{repository.as_uri()}")
    user("daemon", "stop")
    main_job(user)
    imports_all_of(user, "shunter")


@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_is_asked_for_and_then_is_enough(new_user, newest, wheel, extra):
    """In an environment with no pip, and with no other extra to hide what this one lacks."""
    mend(new_user(newest, "uv", wheel), extra)


def test_the_lowest_versions_that_are_allowed(new_user, oldest, repository, wheel):
    user = new_user(oldest, "uv", "--resolution=lowest-direct", "--all-extras", "-r", repository / "pyproject.toml")
    user.install("--no-deps", wheel)
    main_job(user)
    imports_all_of(user, "shunter")
    for extra in EXTRAS.values():
        extra.prove(user)
