PYTHON ?= python3
BIN := .venv/bin
KILLS ?= 300
export PATH := $(PATH):$(CURDIR)/.venv/llama/bin
LOWEST := .venv-lowest/bin
UV := $(LOWEST)/uv pip install --quiet --compile-bytecode --python $(LOWEST)/python
EXTRAS := bitsandbytes,mlflow,peft,s3,tensorboard,wandb
QUICK := --numprocesses 2 --dist worksteal --ignore tests/faults --ignore tests/test_gpt2.py
QUICK += --ignore tests/train/test_trainer_mixin.py  # TRL would raise the versions

.PHONY: install tagger minio runtimes demo test test-slow gpu stress lowest lint reference bench bench-generation bench-prefix bench-epochs bench-targets bench-scoring bench-attribution

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/tc demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: install
	$(BIN)/pytest -m slow --numprocesses 2 --dist worksteal

# For a GPU machine's own Python and packages, with no network. The benchmarks make up their weights and text.
gpu:
	rm -rf build/gpu
	$(PYTHON) -m pip install --quiet --no-deps --no-index --no-build-isolation --target build/gpu .
	cd build/gpu && $(PYTHON) -m pytest --quiet ../../tests/test_gpu.py
	PYTHONPATH=build/gpu:$$PYTHONPATH $(PYTHON) benchmarks/gpu_step.py
	PYTHONPATH=build/gpu:$$PYTHONPATH $(PYTHON) benchmarks/speed.py --only chat small

stress: install
	$(BIN)/pytest tests/faults --kills $(KILLS) --hypothesis-profile thorough --numprocesses 2

# The lowest version that pyproject.toml allows of each dependency, torch included.
lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	$(LOWEST)/pip install --quiet uv
	$(UV) --resolution lowest-direct --editable '.[$(EXTRAS)]'
	$(UV) hypothesis pytest pytest-xdist
	$(LOWEST)/pytest $(QUICK)

# mypy and import-linter cannot follow the package-dir mapping of pyproject.toml, so they check an installed copy.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --no-compile --target build/installed .
	cd build/installed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p teachercache
	cd build/installed && ../../$(BIN)/lint-imports --config ../../pyproject.toml --no-cache

reference: install
	$(BIN)/python -X utf8 docs/reference.py > docs/reference.md

# Without a network TRL cannot be installed, and the benchmark goes on without it.
bench: install
	-$(BIN)/pip install --quiet --retries 0 --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/speed.py $(CORPUS)

bench-generation: install
	$(BIN)/python benchmarks/generating.py $(PROMPTS)

bench-prefix: install
	$(BIN)/python benchmarks/prefix.py

bench-epochs: install
	$(BIN)/python benchmarks/epochs.py $(CORPUS)

bench-targets: install
	$(BIN)/python benchmarks/targets.py $(CORPUS)

bench-scoring: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/scoring.py $(BLIMP)

bench-attribution: tagger
	$(BIN)/python benchmarks/attribution.py $(DATA)

# spaCy's English tagger is not on PyPI. conda-forge has it, for machines that cannot reach GitHub.
tagger: install
	$(BIN)/python -c 'import en_core_web_sm' 2>/dev/null || if command -v micromamba >/dev/null; then \
	  micromamba create --yes --quiet --no-deps --prefix "$(CURDIR)/.venv/tagger" -c conda-forge spacy-model-en_core_web_sm && \
	  cp -r .venv/tagger/en_core_web_sm* .venv/lib/python*/site-packages; \
	else $(BIN)/python -m spacy download en_core_web_sm; fi

# Where students are tested: llama.cpp, and transformers 4 in a folder of its own.
runtimes: install
	command -v convert_hf_to_gguf.py >/dev/null || test -x .venv/llama/bin/llama-server || \
	  micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/llama" -c conda-forge 'llama.cpp=8646=cpu*'
	test -d .venv/transformers-4 || $(BIN)/pip install --quiet --no-deps --target .venv/transformers-4 \
	  'transformers==4.57.*' 'tokenizers==0.22.*' 'huggingface-hub<1'

# The S3 server of the tests. One that is on the PATH serves as well.
minio: install
	command -v minio >/dev/null || test -x .venv/minio/bin/minio || \
	  micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/minio" -c conda-forge minio-server
