PYTHON ?= python3
PYTEST_ARGS ?= -n 3
FRAMEWORKS_PYTEST_ARGS ?= -n 2
CLUSTER_PYTEST_ARGS ?= --durations=10
# A folder with openb/, kueue/ and hami/ in it. Without one, what needs it is skipped.
CORPUS ?=
# With one, test-nodes uses that cluster in place of the rig's. It must be one that the tests may wreck.
TEST_KUBECONFIG ?=
# The ends of the supported range, for test-install. These come from conda-forge, unless you name others.
OLDEST_PYTHON ?= .venv-python3.11/bin/python
NEWEST_PYTHON ?= .venv-python3.15/bin/python
# What differs most between Pythons: shipping functions, forking trials, and processes.
ON_THE_NEWEST = tests/conformance tests/client/test_shipping.py tests/daemon/test_run.py
# Studies need the extra `tune`, whose pinned SciPy has no wheel there. tests/packaging tries that extra without pins.
ON_THE_NEWEST += --deselect tests/conformance/test_local_options.py::TestLocalOptions::test_a_study
DEMO_HOME = $(CURDIR)/.demo
RIG = tests/cluster/rig
CORPUS_OPTION = $(if $(CORPUS),--corpus="$(CORPUS)")
CLUSTER_PYTEST = .venv-test/bin/python -m pytest $(CLUSTER_PYTEST_ARGS) $(CORPUS_OPTION)

.PHONY: demo test test-long test-frameworks test-faults test-install test-cluster test-plane test-nodes test-containers test-ui kubernetes-programs lint bench bench-scale bench-operator bench-operator-scale bench-extender bench-start bench-tuning bench-ui clean

demo: .venv-demo/ready
	@export SHUNTER_HOME="$(DEMO_HOME)"; trap '.venv-demo/bin/shunter daemon stop >/dev/null' EXIT; \
	.venv-demo/bin/python examples/digits_ddp.py

test: .venv-test/ready
	.venv-test/bin/python -m compileall -q src
	.venv-test/bin/python -m pytest -m "not long" $(PYTEST_ARGS) $(CORPUS_OPTION)

test-long: .venv-test/ready
	.venv-test/bin/python -m compileall -q src
	.venv-test/bin/python -m pytest -m long $(PYTEST_ARGS) $(CORPUS_OPTION)

# Stock scripts for Lightning, Transformers, DeepSpeed, Keras and Hydra. It downloads one small model.
test-frameworks: .venv-frameworks/ready
	.venv-frameworks/bin/python -m compileall -q src
	.venv-frameworks/bin/python -m pytest $(FRAMEWORKS_PYTEST_ARGS) tests/frameworks

# About 20 minutes, so CI leaves it out.
test-faults: .venv-test/ready
	.venv-test/bin/python -m tests.core.faults --events 1000000

# Installs the package as users do, so it needs a package index.
test-install: .venv-newest/ready $(OLDEST_PYTHON)
	.venv-newest/bin/python -m compileall -q src
	.venv-newest/bin/python -m pytest $(PYTEST_ARGS) --oldest-python="$(OLDEST_PYTHON)" tests/packaging $(ON_THE_NEWEST)

test-cluster: test-plane test-nodes

# A control plane on loopback. It needs no root.
test-plane: .venv-test/with-clients kubernetes-programs
	$(CLUSTER_PYTEST) tests/cluster/plane

# Two nodes that run real pods. The rig needs root, Debian and cgroup v1.
test-nodes: .venv-test/with-clients kubernetes-programs
	$(if $(TEST_KUBECONFIG),,$(RIG)/on-nodes.sh .cluster) $(CLUSTER_PYTEST) tests/cluster/nodes

# A Docker engine of its own. The rig needs root, Debian and cgroup v1.
test-containers: .venv-test/ready
	$(RIG)/on-engine.sh .cluster .venv-test/bin/python -m pytest $(CLUSTER_PYTEST_ARGS) tests/container

# Needs Chromium on the PATH.
test-ui: .venv-test/with-playwright
	.venv-test/bin/python -m pytest $(CLUSTER_PYTEST_ARGS) tests/ui

kubernetes-programs:
	$(RIG)/install.sh plane .cluster

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

# Installed as a user would have it, not in editable mode.
bench: .venv-bench/ready
	.venv-bench/bin/pip install -q --no-build-isolation --no-deps --force-reinstall .
	.venv-bench/bin/python benchmarks/local.py
	.venv-bench/bin/python benchmarks/admission.py
	$(if $(CORPUS),.venv-bench/bin/python benchmarks/placement.py --corpus "$(CORPUS)",@echo "placement needs CORPUS=FOLDER")

bench-scale: .venv-bench/ready
	.venv-bench/bin/pip install -q --no-build-isolation --no-deps --force-reinstall .
	.venv-bench/bin/python benchmarks/scale.py

# PEER is the command of another controller; see the script's --help.
bench-operator: .venv-bench/ready kubernetes-programs
	.venv-bench/bin/pip install -q --no-build-isolation --no-deps --force-reinstall .
	.venv-bench/bin/python benchmarks/operator_throughput.py $(if $(PEER),--peer "$$PEER")

bench-operator-scale: .venv-bench/ready kubernetes-programs
	.venv-bench/bin/pip install -q --no-build-isolation --no-deps --force-reinstall .
	.venv-bench/bin/python benchmarks/operator_scale.py

bench-extender: .venv-bench/ready kubernetes-programs
	.venv-bench/bin/pip install -q --no-build-isolation --no-deps --force-reinstall .
	.venv-bench/bin/python benchmarks/extender.py

# It needs what test-nodes does.
bench-start: .venv-test/with-clients kubernetes-programs
	$(RIG)/on-nodes.sh .cluster .venv-test/bin/python benchmarks/pod_start.py

# TUNING_ARGS=--ray-processes adds Ray with a process for each trial, which takes minutes.
bench-tuning: .venv-bench/ready .venv-ray/ready
	.venv-bench/bin/pip install -q --no-build-isolation --no-deps --force-reinstall .
	.venv-bench/bin/python benchmarks/tuning.py --ray-python .venv-ray/bin/python $(TUNING_ARGS)

bench-ui: .venv-test/with-playwright
	.venv-test/bin/python benchmarks/page.py

clean:
	rm -rf .venv-* .demo .cluster

.venv-test/with-clients: .venv-test/ready
	$(@D)/bin/pip install -q -c requirements/pins.txt -r requirements/cluster.txt
	$(@D)/bin/pip install -q --no-deps --upgrade --target $(@D)/katib -r requirements/katib.txt
	$(@D)/bin/python -m compileall -q src
	touch $@

.venv-test/with-playwright: .venv-test/ready
	$(@D)/bin/pip install -q -c requirements/pins.txt -r requirements/ui.txt
	touch $@

.venv-ray/ready: requirements/ray.txt
	rm -rf $(@D)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -r $<
	touch $@

.venv-python%/bin/python:
	$(or $(shell command -v micromamba || command -v conda),$(error install micromamba or conda, or set OLDEST_PYTHON and NEWEST_PYTHON)) \
		create --yes --quiet --prefix "$(CURDIR)/.venv-python$*" --channel conda-forge python=$*

.venv-newest/ready: override PYTHON = $(NEWEST_PYTHON)
.venv-newest/ready: | $(NEWEST_PYTHON)

.venv-%/ready: pyproject.toml $(wildcard requirements/*.txt)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Shunter needs Python 3.11+; set PYTHON=")'
	rm -rf $(@D)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -c requirements/pins.txt -r requirements/build.txt -r requirements/$*.txt
	$(@D)/bin/pip install -q -c requirements/pins.txt --no-build-isolation -e .
	touch $@
