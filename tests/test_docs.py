"""Every block of the manual is claimed by a test, and reads.

tests/manual runs those that start jobs, and a test_manual.py those that need an engine, a cluster or root.
"""

import ast
import re
import shlex
import subprocess
import sys
import tomllib
from unittest.mock import Mock

import pytest
import yaml

from shunter.host.settings import read_settings
from shunter.manifests.integrations.frameworks import read_frameworks
from tests.daemon.test_cards import OVER
from tests.harness import ROOT
from tests.manual import reference
from tests.manual.blocks import PAGES, block, blocks_of, claimed
from tests.surface.interfaces import every_command

COMMANDS = dict(every_command())
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
TEST_OF_EXAMPLE = {
    "allreduce.py": "test_examples.py::test_torch_all_reduces_over_two_nodes_of_two_processes",
    "custom-collector/Dockerfile": "test_docs.py::test_the_collectors_image_has_what_its_experiment_runs",
    **dict.fromkeys(
        ("custom-collector/collector.py", "custom-collector/experiment.yaml", "custom-collector/train.py"),
        "daemon/test_experiments.py::test_the_example_collector_reports_through_a_restart_of_the_daemon",
    ),
    "digits_ddp.py": "test_examples.py::test_the_demo_trains_and_draws_its_waterfall",
    "jax_allgather.py": "test_examples.py::test_jax_gathers_over_two_nodes",
    **dict.fromkeys(
        ("project/evaluate.py", "project/train.py"),
        "cluster/nodes/test_projects.py::"
        "test_a_preempted_training_and_its_evaluation_end_alike_on_two_nodes_and_on_one_machine",
    ),
    "pytorchjob.yaml": "manual/test_commands.py::test_a_pytorchjob",
    "queues/two-teams.yaml": "manual/test_commands.py::test_queues",
    "tracing/collector.yaml": "test_docs.py::test_the_collectors_settings_name_only_what_they_define",
    "tracing/traced_job.py": "manual/test_commands.py::test_tracing",
    "tune_digits.py": "client/test_optimizer.py::test_early_stopping_saves_epochs_of_a_real_model_at_the_same_accuracy",
    "xgboost_digits.py": "test_examples.py::test_xgboost_workers_agree_on_one_model",
}


def test_every_block_is_claimed():
    """The reference's blocks are the commands' own examples, which local/test_help.py checks."""
    unclaimed = {each for page in PAGES if page != reference.PAGE for each in blocks_of(page)} - claimed()
    assert not unclaimed, f"no test calls block(PAGE, WORDS) for {', '.join(sorted(map(str, unclaimed)))}"


def test_the_reference_of_commands_says_what_their_help_says():
    is_current = (ROOT / reference.PAGE).read_text() == reference.page()
    assert is_current, f"{reference.PAGE} is out of date; run `{reference.REWRITE}`"


def test_every_example_has_a_test():
    files = (path for path in ROOT.glob("examples/**/*") if path.is_file() and path.suffix not in (".md", ".pyc"))
    assert {str(path.relative_to(ROOT / "examples")) for path in files} == set(TEST_OF_EXAMPLE)
    for path, _, name in (test.partition("::") for test in TEST_OF_EXAMPLE.values()):
        assert f"def {name}(" in (ROOT / "tests" / path).read_text()


def command_of(words):
    path = max((path for path in COMMANDS if words[: len(path.split())] == path.split()), key=len)
    return COMMANDS[path], words[len(path.split()) :]


def parse(fenced):
    """As far as that can be done without running it."""
    assert fenced.commands
    for line in fenced.commands:
        subprocess.run(["sh", "-n", "-c", line], check=True)
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for part in re.split(r"\0[|&;>]+\0", "\0".join(lexer)):
            words = part.split("\0")
            if words[0] == "shunter":
                command, arguments = command_of(words)
                assert command.name != "shunter", f"{fenced}: there is no such command"
                command.make_context(command.name, arguments)
            assert all((ROOT / word).exists() for word in words if word.startswith(("deploy/", "examples/")))


def test_the_first_commands_parse():
    """`make test` cannot run itself. test_examples.py runs the demo's script."""
    parse(block("README.md", "make demo"))


def test_the_commands_for_frameworks_parse():
    """tests/frameworks runs their like."""
    parse(block("docs/reference/frameworks.md", "deepspeed train.py"))


def test_the_commands_for_a_labs_servers_parse():
    """The guide says that these were not run. They need k3s, NFS and GPUs. cluster/plane/test_lab.py runs the rest."""
    parse(block("docs/guides/lab.md", "nvidia-ctk config"))
    parse(block("docs/guides/lab.md", "sh -s - server"))
    parse(block("docs/guides/lab.md", "sh -s - agent"))
    parse(block("docs/guides/lab.md", "helm upgrade"))
    parse(block("docs/guides/lab.md", "exportfs"))


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_options_extras_and_targets_that_are_named_exist(page):
    text = (ROOT / page).read_text()
    for span in re.findall(r"`(shunter [a-z][^`|]*)[`|]", text):
        command, arguments = command_of(span.partition(" -- ")[0].split())
        assert command.name != "shunter", span
        known = {"--help", *(flag for each in command.params for flag in each.opts + each.secondary_opts)}
        assert {word.partition("=")[0] for word in arguments if re.match(r"--?\w", word)} <= known, span
    for source, names in re.findall(r"pip install ['\"]?([\w.]+)\[([\w,]+)\](?! @)", text):
        assert source == ".", "no index has Shunter, so install it from its folder"
        assert set(names.split(",")) <= set(EXTRAS)
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    assert set(re.findall(r"(?m)(?:`|^)make ([\w-]+)(?=`| +#| [A-Z]+=|$)", text)) <= set(targets)


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_files_that_the_architecture_names_exist():
    paths = re.findall(r"`([\w/]+\.py|\w+/[\w/]*/)`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 50
    missing = [
        path for path in paths if not (ROOT / ("" if path.startswith("tests/") else "src/shunter") / path).exists()
    ]
    assert [path for path in missing if not path.startswith(("src/", "jobs/", "studies/UID"))] == []


@pytest.fixture
def settings(tmp_path):
    def read(fenced):
        (tmp_path / "config.toml").write_text(fenced.text)
        return read_settings(tmp_path / "config.toml")

    return read


def test_settings(settings):
    assert settings(block("docs/guides/queues.md", "[scheduling]")).defaults.min_run_seconds == 300
    assert [card.id for card in settings(block("docs/reference/one-machine.md", "[machine]")).cards] == ["0", "3"]
    cards = settings(block("docs/reference/gpus.md", "[machine]")).cards
    assert [(card.id, card.slots, card.numa) for card in cards] == [("1", 4, 0), ("GPU-8f6a2c1e", 10, 1)]
    assert settings(block("docs/guides/unattended.md", "[stalls]")).stalls.idle == (1800, 4 * 3600)
    assert settings(block("docs/guides/unattended.md", "[retention]")).retention.history_jobs == 50_000


def test_a_trainjob_alone_and_with_initializers(alone):
    job = yaml.safe_load(block("docs/reference/trainjob.md", "kind: TrainJob").text)
    fetching = job | {
        "spec": job["spec"] | yaml.safe_load(block("docs/reference/trainjob.md", "initializer:").text)["spec"]
    }
    fetching["metadata"] = {"name": "fetching"}
    report = alone("apply", "--dry-run", "-f", "-", input=yaml.safe_dump_all([job, fetching])).stdout
    assert report.count(" valid") == 2


def test_the_cluster_queue_is_that_of_the_example():
    example = yaml.safe_load_all((ROOT / "examples/queues/two-teams.yaml").read_text())
    assert yaml.safe_load(block("docs/guides/queues.md", "kind: ClusterQueue").text) in list(example)


def test_a_framework():
    assert "Render" in [
        each.api.kind for each in read_frameworks([block("docs/guides/other-jobs.md", "kind: Render").text])
    ]


def test_the_message_for_a_misspelt_field(alone):
    queue = "apiVersion: kueue.x-k8s.io/v1beta2\nkind: ClusterQueue\nmetadata: {name: team-a}\nspec:\n  premption: {}"
    (alone.folder / "queues.yaml").write_text("\n" * 7 + queue)
    assert block("docs/reference/manifests.md", "premption").text in alone("apply", "-f", "queues.yaml", code=2).stderr


def test_the_watchdogs_message():
    assert block("docs/guides/gpus.md", "over its share").text == f"{OVER}\n"


def test_the_limit_for_an_older_pytorch_is_the_fraction_that_a_newer_one_is_given():
    torch = Mock(**{"cuda.get_device_properties.return_value.total_memory": 40 * 2**30})
    names = {"torch": torch, "os": Mock(environ={"SHUNTER_GPU_MEMORY": "8192,4096"})}
    exec(block("docs/guides/gpus.md", "set_per_process_memory_fraction").text, names)
    torch.cuda.set_per_process_memory_fraction.assert_called_once_with(0.175)


def test_the_collectors_image_has_what_its_experiment_runs():
    folder = ROOT / "examples/custom-collector"
    *files, place = re.search(r"(?m)^COPY (.*)", (folder / "Dockerfile").read_text())[1].split()
    scripts = re.findall(r"examples/\S+\.py", (folder / "experiment.yaml").read_text())
    assert sorted(place + name for name in files) == sorted(scripts)
    trees = [node for name in files for node in ast.walk(ast.parse((folder / name).read_text()))]
    imported = {alias.name for node in trees if isinstance(node, ast.Import) for alias in node.names}
    assert imported - sys.stdlib_module_names == {"grpc"}


def test_the_collectors_settings_name_only_what_they_define():
    settings = yaml.safe_load((ROOT / "examples/tracing/collector.yaml").read_text())
    assert settings["service"]["pipelines"]["traces"] == {
        part: [*settings[part]] for part in ("receivers", "exporters")
    }
    port = settings["receivers"]["otlp"]["protocols"]["http"]["endpoint"].rpartition(":")[2]
    fenced = block("examples/tracing/README.md", "opentelemetry-collector")
    assert f"localhost:{port} " in fenced.text and f":{port}:{port} " in fenced.text
    parse(fenced)
