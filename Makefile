PYTHON ?= python3
BIN := .venv/bin
# Another pair for the demo: make demo BASE=... INSTRUCT=...
BASE ?= HuggingFaceTB/SmolLM2-135M
INSTRUCT ?= HuggingFaceTB/SmolLM2-135M-Instruct
# One worker more than the two cores that tests may count on, since many wait for a server or a timer.
PYTEST_OPTIONS := -n 3 --dist loadgroup
BENCHMARKS := shared merge undo zero layouts faults users done scaling supervision predictions traced quality tune data synthesis demo

.PHONY: setup demo test test-gpu test-floors test-full lint reference bench-graft bench-blend bench-documents bench-trainer bench-declining bench-knowledge $(BENCHMARKS:%=bench-%)

setup: .venv/installed
	@$(BIN)/python -m compileall -q src flows tasks

.venv/installed: pyproject.toml
	$(PYTHON) scripts/make_environment.py --keep-torch .venv -e '.[dev,deepspeed,documents]'
	touch $@

.venv-floors/installed: pyproject.toml
	$(PYTHON) scripts/make_environment.py --floors .venv-floors -e '.[dev,deepspeed,documents]'
	touch $@

.venv-peers/installed:
	$(PYTHON) scripts/make_environment.py .venv-peers mergekit==0.1.5 residuals==0.3.2
	touch $@

demo: setup
	$(BIN)/python scripts/demo.py '$(BASE)' '$(INSTRUCT)'

test: setup
	$(BIN)/pytest $(PYTEST_OPTIONS) -m 'not full'

# The first thing to run on a new GPU machine.
test-gpu: setup
	$(BIN)/python -c 'import torch; torch.zeros(1, device="cuda")'
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m gpu

test-floors: .venv-floors/installed
	.venv-floors/bin/pytest $(PYTEST_OPTIONS) -m 'not full'

# It declares Python 3.12, but its parser, model and checkpoints work on 3.11.
.venv/megatron:
	$(BIN)/pip install -q --no-deps --ignore-requires-python --python-version 3.12 --only-binary :all: \
		--target $@ megatron-core==0.17.0

# For its copies of the published chat templates, and to compare the trainer with.
.venv/trl:
	$(BIN)/pip install -q --no-deps --target $@ trl==1.20.0

# Many servers pin it, and it must read a graft as transformers 5 does.
.venv/transformers4:
	$(BIN)/pip install -q --no-deps --target $@ 'transformers<5' 'huggingface-hub<1' 'tokenizers>=0.22,<=0.23'

# Only their saving code runs, so they come with no more than it imports.
.venv/trainers:
	$(BIN)/pip install -q --no-deps --target $@ torchtitan==0.4.0 spmd-types==0.3.1 torch-remat==0.2.2 \
		torch-checkpointing==0.1.1 attn-gym==0.0.17 einops tyro verl==0.9.1 tensordict==0.10.0 pyvers codetiming \
		omegaconf orjson torchdata lightning==2.6.6 lightning-utilities torchmetrics torchtune==0.6.1 torchao==0.13.0 \
		sentencepiece tiktoken

# Only its parser runs, on configs/launchers/skypilot.yaml.
.venv/skypilot:
	$(BIN)/pip install -q --target $@ skypilot==0.14.3

CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))

.venv/seaweedfs:
	@test -n '$(CONDA)' || { echo 'The S3 server comes from conda-forge: install micromamba, mamba or conda.'; exit 1; }
	$(CONDA) create -q -y -p '$(CURDIR)/$@' --override-channels -c conda-forge seaweedfs

# Its converter is only in its source. Where that cannot be cloned, its test is skipped, and says so.
.venv/llama.cpp:
	$(CONDA) create -q -y -p '$(CURDIR)/$@' --override-channels -c conda-forge 'llama.cpp=*=cpu*'
	$(BIN)/pip install -q sentencepiece
	-test -n "$$LLAMA_CPP" || git clone -q --depth 1 https://github.com/ggml-org/llama.cpp $@/source

# In one environment with llama.cpp, it would load that one's ggml, and crash.
.venv/ollama:
	$(CONDA) create -q -y -p '$(CURDIR)/$@' --override-channels -c conda-forge 'ollama=*=cpu*'

test-full: setup .venv/megatron .venv/seaweedfs .venv/trl .venv/transformers4 .venv/trainers .venv/llama.cpp .venv/ollama .venv/skypilot
	$(BIN)/pip install -q -e '.[browser,harness,ray,s3]'
	command -v chromium || command -v chromium-browser || command -v google-chrome \
		|| { as_root=$$([ $$(id -u) = 0 ] || echo sudo); $$as_root apt-get update -q && $$as_root apt-get install -qy chromium; }
	$(BIN)/pytest $(PYTEST_OPTIONS)
	$(MAKE) test-floors

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: setup
	$(BIN)/python scripts/config_reference.py > docs/config.md

bench-graft bench-blend: bench-%: setup .venv-peers/installed
	$(BIN)/python -m benchmarks.$* --peers .venv-peers

# The libraries that release 0.1 converted documents with.
.venv/released-converters:
	$(BIN)/pip install -q --target $@ mammoth markdownify

bench-documents: setup .venv/released-converters
	$(BIN)/python -m benchmarks.documents --released .venv/released-converters

# SET is a JSON list of paragraphs, each with its `context` and its `questions`.
bench-declining bench-knowledge: bench-%: setup
	$(BIN)/python -m benchmarks.$* $(SET)

bench-trainer: setup .venv/trl
	$(BIN)/python -m benchmarks.trainer --trl .venv/trl

$(BENCHMARKS:%=bench-%): bench-%: setup
	$(BIN)/python -m benchmarks.$*
