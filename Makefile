PYTHON ?= python3
BIN := .venv/bin

# Packages are installed uncompiled, so each of the tests' processes would compile them anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint oldest triton gpu minio

demo: .venv/demo.installed
	rm -rf runs/demo
	$(BIN)/gradsight run --dir runs/demo examples/digits.py
	@echo "\nTo open this run in a browser: $(BIN)/gradsight view runs/demo"

test: lint
	$(BIN)/pytest -n 2 --dist loadscope --no-loadscope-reorder -rfEs

# All that needs no framework, and the basics of each adapter.
QUICK := api capture core export faults fixtures recording stats store viewer rules/run \
	cli/test_show.py debugger/test_commands.py rules/step/test_non_finite.py \
	$(addprefix adapters/torch/test_,loops.py recurrent.py restrict.py watch.py) \
	$(addprefix adapters/tensorflow/,ops session/test_sessions.py tape/test_tapes.py) \
	adapters/jax/test_jax.py::test_the_gradient_is_that_before_the_chains_clipping

quick: lint
	$(BIN)/pytest -n 2 --dist loadscope -m "not slow" $(addprefix tests/,$(QUICK))

oldest: build/oldest/installed
	build/oldest/bin/python -m pytest -q tests/conformance

build/oldest/installed: pyproject.toml
	micromamba create --quiet --yes --prefix $(CURDIR)/build/oldest --channel conda-forge \
		python=3.11 pip "pytorch-cpu=2.6" "numpy=1.26"
	build/oldest/bin/pip install --quiet --no-compile --group oldest --editable .
	touch $@

# An S3 server, for the tests of buckets. They are skipped without one.
minio: build/minio/bin/minio

build/minio/bin/minio:
	micromamba create --quiet --yes --prefix $(CURDIR)/build/minio --channel conda-forge minio-server

# Triton's interpreter runs the GPU kernels on the CPU. It has a folder of its own, since torch's
# compiler behaves otherwise where it finds Triton.
triton: build/triton/installed
	PYTHONPATH=build/triton TRITON_INTERPRET=1 $(BIN)/pytest -q -n 2 tests/gpu

build/triton/installed: .venv/dev.installed
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target build/triton triton
	touch $@

# For a machine with a GPU, whose $(PYTHON) has torch, pytest and this package's dependencies.
gpu:
	PYTHONPATH=src $(PYTHON) -m pytest -q tests/gpu
	PYTHONPATH=src $(PYTHON) benchmarks/gpu_overhead.py

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One environment, filled with a dependency group of pyproject.toml.
.venv/%.installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --no-compile --group $* --editable ".[tensorboard,wandb,mlflow,s3]"
	touch $@
