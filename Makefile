PYTHON ?= python3
OLDEST_PYTHON ?= 3.10
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
BIN = .venv/bin
QUICK = .venv-quick/bin
UV = .venv-uv/bin/uv
LIGHT_EXTRAS = ui serve parquet
LIGHT = $(LIGHT_EXTRAS:%=-e ".[%]")
# The pins were resolved for Python 3.11. Some have no release for 3.10, which gets the published ranges.
PINS = $(shell $(PYTHON) -c "import sys; print('-c constraints.txt' * (sys.version_info >= (3, 11)))")
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check
UV_VENV = $(UV) venv --quiet --clear --python
UV_INSTALL = $(UV) pip install --quiet --compile-bytecode --python $(@D)/bin/python
# The files are fetched by name, since a mirror of the hub may serve them and fail to list them.
DOWNLOAD = -c "import sys, huggingface_hub as hub; [hub.hf_hub_download('$(MODEL)', name) for name in sys.argv[1:]]" \
	config.json generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json vocab.json merges.txt
# An ordinary install compiles the source. Where Python may not write bytecode, each process of a test would do so again.
COMPILE = -m compileall -q otel_rollout exporters
PYTEST = -m pytest -n 2 --dist loadfile --no-loadscope-reorder
# Programs whose pins conflict with the trainers' have environments of their own.
PEERS = .venv-weave/weave.stamp .venv-agents/agents.stamp .venv-harbor/harbor.stamp
# These trainers' own packages are laid over .venv by their tests, so that they share its torch.
LAYERS = .venv-unsloth/layer.stamp .venv-swift/layer.stamp .venv-skyrl/layer.stamp

.PHONY: help demo test heavy-half light-half test-heavy test-newest test-oldest quick lint format docs bench

help:
	@echo "make demo    trace a small model on the CPU, into the journal and MLflow"
	@echo "make test    lint and every test, the quick ones on both the newest and the oldest dependencies"
	@echo "make quick   the tests that need no backend, framework, model or browser, in a light environment"
	@echo "make lint    ruff, mypy and the layers"
	@echo "make format  reformat, and fix what ruff can"
	@echo "make docs    write the API reference from the docstrings"
	@echo "make bench   measure speed and size against other tracers; add SHORT=1 for a rough answer soon"

demo: .venv/demo.stamp
	$(BIN)/python examples/calculator_agent.py

# The two halves run side by side, because installing and starting servers leave a core idle for much of the time.
test: $(UV)
	$(MAKE) -j2 --keep-going heavy-half light-half

heavy-half:
	$(MAKE) -j1 test-heavy

light-half:
	$(MAKE) -j1 lint test-newest test-oldest

test-heavy: .venv/dev.stamp $(PEERS) $(LAYERS)
	$(BIN)/python $(COMPILE)
	$(BIN)/python $(PYTEST) -m "backend or framework or browser"

test-newest test-oldest: test-%: .venv-%/light.stamp
	.venv-$*/bin/python $(COMPILE)
	.venv-$*/bin/python $(PYTEST) --quick

quick: .venv-quick/light.stamp
	$(QUICK)/python $(COMPILE)
	$(QUICK)/python $(PYTEST) --quick

lint: .venv-quick/light.stamp
	$(QUICK)/ruff check .
	$(QUICK)/ruff format --check .
	$(QUICK)/mypy
	$(QUICK)/lint-imports --no-logo

format: .venv-quick/light.stamp
	$(QUICK)/ruff format .
	$(QUICK)/ruff check --fix .

docs: .venv-quick/light.stamp
	$(QUICK)/python docs/write_api.py

bench: .venv/dev.stamp $(PEERS)
	$(BIN)/python $(COMPILE)
	$(BIN)/python -m benchmarks $(if $(SHORT),--short)

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python $(PIP_INSTALL) -c constraints.txt uv

.venv/demo.stamp: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time, this takes a few minutes."
	$(BIN)/python $(PIP_INSTALL) $(PINS) torch==2.13.0
	$(BIN)/python $(PIP_INSTALL) $(PINS) -e ".[demo]"
	$(BIN)/python $(DOWNLOAD) model.safetensors
	touch $@

.venv/dev.stamp: .venv/demo.stamp requirements/dev.txt requirements/quick.txt requirements/no-deps.txt
	$(BIN)/python $(PIP_INSTALL) $(PINS) -e ".[all]" -r requirements/dev.txt
	$(BIN)/python $(PIP_INSTALL) $(PINS) --no-deps -r requirements/no-deps.txt
	touch $@

.venv-quick/light.stamp: pyproject.toml constraints.txt requirements/quick.txt requirements/lint.txt | $(UV)
	$(UV_VENV) $(PYTHON) $(@D)
	$(UV_INSTALL) $(PINS) $(LIGHT) -r requirements/quick.txt -r requirements/lint.txt
	$(@D)/bin/python $(DOWNLOAD)
	touch $@

# What a user gets today: pip resolves it, with no pins. Delete the directory to resolve it again.
# The project comes last, so that no package of the tests holds one of its dependencies back.
.venv-newest/light.stamp: pyproject.toml requirements/quick.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP_INSTALL) -r requirements/quick.txt
	$(@D)/bin/python $(PIP_INSTALL) --upgrade --upgrade-strategy eager --no-warn-conflicts $(LIGHT)
	$(@D)/bin/python $(DOWNLOAD)
	touch $@

# Python 3.10, with the lowest version that pyproject.toml allows of each dependency.
.venv-oldest/light.stamp: pyproject.toml requirements/quick.txt | $(UV)
	$(UV_VENV) $(OLDEST_PYTHON) $(@D)
	$(UV) pip compile --quiet --python $(@D)/bin/python --resolution lowest-direct --no-deps \
		pyproject.toml $(LIGHT_EXTRAS:%=--extra %) --output-file $(@D)/lowest.txt
	$(UV_INSTALL) $(LIGHT) -r requirements/quick.txt -c $(@D)/lowest.txt
	$(@D)/bin/python $(DOWNLOAD)
	touch $@

.venv-weave/weave.stamp: requirements/weave-server.txt | $(UV)
	$(UV_VENV) $(PYTHON) $(@D)
	$(UV_INSTALL) -r $<
	touch $@

# Only Harbor's trajectory validator is used. It needs pydantic alone, and runs on an older Python than Harbor asks for.
.venv-harbor/harbor.stamp: | .venv/dev.stamp
	$(BIN)/python $(PIP_INSTALL) --no-deps --ignore-requires-python --upgrade --target $(@D) harbor==0.26.0
	touch $@

.venv-agents/agents.stamp: pyproject.toml requirements/agents.txt | $(UV)
	$(UV_VENV) $(PYTHON) $(@D)
	$(UV_INSTALL) -e . -r requirements/agents.txt
	touch $@

# SkyRL declares Python 3.12, and its tests run on 3.11 too.
.venv-skyrl/layer.stamp: LAYER_OPTIONS = --python-version 3.12
$(LAYERS): .venv-%/layer.stamp: requirements/%.txt .venv/dev.stamp | $(UV)
	rm -rf $(@D)
	$(UV) pip install --quiet --python $(BIN)/python $(LAYER_OPTIONS) --no-deps --target $(@D) -r $<
	touch $@
