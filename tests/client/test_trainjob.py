"""The TrainJob that a request becomes, as the operator's own reader takes it."""

import copy
import json
import os
import shlex

import pytest

from shunter import trainer as api
from shunter.client.backend import open_jobs
from shunter.client.kubernetes.trainjob import LARGEST_BYTES
from shunter.client.request import JobRequest
from shunter.client.traces import ParentSpan
from shunter.model.resources import CardShare, Resources
from shunter.trainer import CustomTrainer, CustomTrainerContainer, options
from tests.client.pod import RUNTIMES, expanded, manifest_of, read, requested


def nothing():
    pass


def container_of(manifest, step="node-0", runtime=None):
    return read(manifest, runtime)[1][step]["spec"]["containers"][0]


def torchtune_runtime():
    runtime = copy.deepcopy(RUNTIMES["torch-distributed"])
    runtime["metadata"]["labels"]["trainer.kubeflow.org/framework"] = "torchtune"
    return runtime


def test_every_option_reaches_the_job_that_the_operator_queues():
    resources = {"cpu": "1500m", "memory": "1G", "gpu_memory": "8Gi", "gpu_cores": 25, "example.com/NPU": 2}
    resources["mig-1g.5gb"] = 1
    request = requested(
        CustomTrainer(func=nothing, image="mine", num_nodes=4, resources_per_node=resources | {"storage": "2Gi"}),
        *(options.Name("j"), options.Queue("research"), options.Priority(-3), options.Retries(2)),
        *(options.ActiveDeadlineSeconds(1.5), options.GracePeriodSeconds(0), options.MinNodes(2)),
        *(
            options.ProcsPerNode(3),
            options.Labels({"team": "a"}),
            options.Annotations({"nvidia.com/use-gputype": "A1"}),
        ),
    )
    workload, pods = read(manifest_of(request, parent=ParentSpan("a" * 32, "b" * 16, False, "k=v")))
    job, (role,) = workload.job, workload.job.roles
    assert (job.name, job.queue, job.priority, job.retries, job.title) == ("j", "research", -3, 2, "fit()")
    assert (job.timeout_seconds, job.grace_seconds, job.labels["team"]) == (2, 0, "a")
    assert (role.replicas, role.min_replicas, role.processes, role.constraints.cards.use_types) == (4, 2, 3, ("A1",))
    assert (role.resources, role.share) == (Resources(1500, 10**9, 1), CardShare(8 * 2**30, 0, 25))
    assert dict(role.extras) == {"example.com/NPU": 2, "ephemeral-storage": 2**31, "nvidia.com/mig-1g.5gb": 1}
    assert (job.trace.trace_id, job.trace.parent_id, job.trace.sampled, job.trace.state) == (
        *("a" * 32, "b" * 16),
        *(False, "k=v"),
    )
    assert pods["node-3"]["spec"]["containers"][0]["image"] == "mine"


def test_a_priority_is_a_class_or_a_number_and_goes_before_a_label():
    label = options.Labels({"kueue.x-k8s.io/priority-class": "low"})
    jobs = [read(manifest_of(requested(None, label, options.Priority(each))))[0].job for each in ("high", 0)]
    assert [job.priority_class for job in jobs] == ["high", ""]


def test_nothing_of_the_callers_surroundings_is_sent(monkeypatch, tmp_path):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    monkeypatch.setattr("sys.argv", ["train.py", "--password=hunter2"])
    monkeypatch.syspath_prepend(tmp_path)
    request = requested(CustomTrainer(func=nothing))
    assert "hunter2" not in json.dumps(manifest_of(request))
    assert b"hunter2" not in request.function and os.fsencode(tmp_path) not in request.function


@pytest.mark.parametrize(
    ("command", "settings", "program"),
    [
        ("./train --flag", {}, "./train"),
        ("sh -c 'echo python'", {}, "sh"),
        ("./train", {"processes": 2}, "python3"),
        ("./train", {"runtime": "torch-distributed"}, "python3"),
        ("torchrun train.py", {}, "python3"),
        ("bash -c 'cd src && A=1 python train.py'", {}, "python3"),
        ("env A=1 python3.12 -m train", {}, "python3"),
        ("/opt/venv/bin/python train.py", {}, "/opt/venv/bin/python"),
    ],
)
def test_an_image_needs_python_only_for_python_or_for_several_processes(command, settings, program):
    words = shlex.split(command)
    ran, _ = expanded(container_of(manifest_of(JobRequest(command=words, **settings))))
    assert ran[0] == program and ran[-len(words) :] == words


def test_a_plain_command_gets_its_rank_and_its_text_unchanged():
    request = JobRequest(command=["echo", "$(RANK)", "$$"], nodes=2, env={"A": "$(RANK)$$", "B": "$(A)"})
    command, environ = expanded(container_of(manifest_of(request), "node-1"))
    assert command == ["echo", "$(RANK)", "$$"]
    assert [environ[name] for name in ("A", "B", "RANK", "WORLD_SIZE", "PET_NNODES")] == [
        *("$(RANK)$$", "$(A)"),
        *("1", "2", "2"),
    ]


def test_a_container_is_sent_as_kubeflow_sends_it():
    trainer = CustomTrainerContainer("mine", resources_per_node={"gpu": 0}, env={"A": "b"})
    spec = manifest_of(requested(trainer, options.TrainerArgs(["--lr", 0.1])))["spec"]
    none = {"nvidia.com/gpu": "0"}
    assert spec == {
        "runtimeRef": {"name": "python", "kind": "ClusterTrainingRuntime"},
        "trainer": {
            "image": "mine",
            "args": ["--lr", "0.1"],
            "env": [{"name": "A", "value": "b"}],
            "resourcesPerNode": {"requests": none, "limits": none},
        },
    }
    assert manifest_of(requested())["spec"].keys() == {"runtimeRef"}


@pytest.mark.parametrize("several", [list, tuple, set])
def test_initializers_get_their_variables(several):
    initializer = api.Initializer(
        api.DataCacheInitializer("cache://a/b", "s3://c", 2),
        api.HuggingFaceModelInitializer("hf://a/b", several(["*.a", "b"]), "$$"),
    )
    manifest = manifest_of(requested(initializer=initializer))
    dataset, model = (container_of(manifest, f"{part}-initializer-0") for part in ("dataset", "model"))
    environ = expanded(dataset | {"command": []})[1]
    assert (environ["STORAGE_URI"], environ["CLUSTER_SIZE"], environ["METADATA_LOC"]) == ("cache://a/b", "3", "s3://c")
    environ = expanded(model | {"command": []})[1]
    assert (environ["IGNORE_PATTERNS"], environ["ACCESS_TOKEN"]) == ("*.a,b", "$$")


@pytest.mark.parametrize(
    ("uri", "data"),
    [("hf://a/b", "data_dir=/workspace/dataset/."), ("hf://a/b/x/y.json", "data_files=/workspace/dataset/x/y.json")],
)
def test_torchtunes_settings_become_its_arguments(uri, data):
    config = api.TorchTuneConfig(
        dtype=api.DataType.BF16,
        epochs=2,
        num_nodes=2,
        peft_config=api.LoraConfig(lora_rank=8, use_dora=False, lora_attn_modules=["q_proj", "v_proj"]),
        dataset_preprocess_config=api.TorchTuneInstructDataset(api.DataFormat.JSON, column_map={"input": "q"}),
    )
    initializer = api.Initializer(api.HuggingFaceDatasetInitializer(uri))
    request = requested(api.BuiltinTrainer(config), initializer=initializer)
    trainer = manifest_of(request, torchtune_runtime())["spec"]["trainer"]
    assert (trainer["command"], trainer["numNodes"]) == (["tune", "run"], 2)
    assert trainer["args"] == [
        *("dtype=bf16", "epochs=2", f"dataset.{data}"),
        *("model.lora_rank=8", "model.use_dora=False", "model.lora_attn_modules=[q_proj,v_proj]"),
        *("dataset=torchtune.datasets.instruct_dataset", "dataset.source=json", "dataset.column_map={'input': 'q'}"),
    ]


def test_runtime_patches_all_apply():
    def patch(**pod):
        template = options.PodTemplatePatch(spec=options.PodSpecPatch(**pod))
        job = options.ReplicatedJobPatch("node", options.JobTemplatePatch(spec=options.JobSpecPatch(template)))
        job_set = options.JobSetTemplatePatch(spec=options.JobSetSpecPatch([job]))
        return options.RuntimePatch(options.TrainingRuntimeSpecPatch(job_set))

    mount = options.ContainerPatch("node", volume_mounts=[{"name": "v", "mountPath": "/v"}])
    first = patch(volumes=[{"name": "v", "emptyDir": {}}], containers=(mount,))
    request = requested(None, first, patch(node_selector={"a_b": "c"}), options.GracePeriodSeconds(5))
    spec = read(manifest_of(request))[1]["node-0"]["spec"]
    assert (spec["nodeSelector"], spec["terminationGracePeriodSeconds"]) == ({"a_b": "c"}, 5)
    assert spec["containers"][0]["volumeMounts"][1:] == [{"name": "v", "mountPath": "/v"}]


def test_no_variable_is_too_long_for_linux_and_too_much_is_refused():
    def sized(count):
        return manifest_of(requested(CustomTrainer(func=lambda data: None, func_args={"data": os.urandom(count)})))

    variables = sized(500_000)["spec"]["trainer"]["env"]
    assert len(variables) > 1 and all(len(each["name"]) + len(each["value"]) < 2**17 - 2 for each in variables)
    with pytest.raises(ValueError, match=r"fit\(\) with its arguments.* a TrainJob can carry 768Ki; put large data"):
        sized(LARGEST_BYTES)


@pytest.mark.parametrize(
    ("trainer", "chosen", "complaint"),
    [
        (api.BuiltinTrainer(api.TorchTuneConfig()), [], "runtime python cannot run a BuiltinTrainer"),
        (api.BuiltinTrainer({}), [], "config must be of the type TorchTuneConfig, not a dict"),
        (api.BuiltinTrainer(api.TorchTuneConfig()), [options.TrainerArgs(["a"])], "cannot go with a BuiltinTrainer"),
        (CustomTrainerContainer("i", resources_per_node={"a.com/b": "lots"}), [], "'lots' is not an amount"),
        (CustomTrainerContainer("i", env={"_SHUNTER_PARCEL_0": ""}), [], "Shunter sets _SHUNTER_PARCEL_0 itself"),
        (CustomTrainerContainer("i", env={"A": "\udcff"}), [], "not valid Unicode"),
        (None, [options.MinNodes(2)], "the minimum of 2 nodes is above the job's full size of 1"),
        (None, [options.Annotations({"hami.io/gpu-scheduler-policy": "spred"})], "did you mean 'spread'"),
        (None, [lambda spec, *_: spec.update(status={"a": 1})], "the setting status cannot be honoured"),
    ],
)
def test_bad_input_is_a_value_error(trainer, chosen, complaint):
    with pytest.raises(ValueError, match=complaint):
        manifest_of(requested(trainer, *chosen))


def test_a_pod_defaults_to_kubernetes_and_a_setting_goes_before_that(alone, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(alone.folder / "absent"))
    assert open_jobs(None, None, print).backend == "local"
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert open_jobs(None, None, print).backend == "kubernetes"
    assert "there is no kubeconfig at" in alone("jobs", code=1).stderr
    alone.configure("backend = 'local'")
    assert open_jobs(None, None, print).backend == "local"


@pytest.mark.parametrize(
    ("command", "instead"),
    [("cordon --all", "kubectl cordon NODE"), ("metrics", "operator's /metrics"), ("daemon status", "shunter doctor")],
)
def test_commands_for_one_machine_say_what_to_use_instead(alone, command, instead):
    result = alone("--backend", "kubernetes", *command.split(), code=2, env={"KUBECONFIG": os.devnull})
    assert instead in result.stderr


def test_the_configuration_of_another_client_is_refused():
    with pytest.raises(ValueError, match="name a kubeconfig with config_file"):
        api.TrainerClient(api.KubernetesBackendConfig(client_configuration=object()))
