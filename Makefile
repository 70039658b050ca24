PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
VISION_VENV ?= build/vision-venv
VISION := torch==2.14.1 torchvision==0.29.1
GPU_VENV ?= build/gpu-venv
CUDA_PACKAGES ?= build/cuda-packages
ENGINES ?= build/engines
CONSUMERS ?= build/consumers
PEERS ?= build/peers
RAY_VENV ?= build/ray-venv
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13

.PHONY: demo test test-gpu lint docs conformance differential sweep detection engines consumers cluster placement installs benchmark jobs schemas

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup -q

# onnxruntime-gpu cannot stand beside onnxruntime, so this has an environment of its own, of several gigabytes.
test-gpu:
	@nvidia-smi -L 2>/dev/null | grep -q '^GPU' || { echo "nvidia-smi finds no NVIDIA GPU, so no test was run."; exit 1; }
	@$(MAKE) --no-print-directory $(GPU_VENV)/.gpu
	$(GPU_VENV)/bin/python -m tests.gpu_report

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 DISABLE_MKDOCS_2_WARNING=true $(BIN)/mkdocs build --strict --site-dir $(VENV)/site
	@echo "The manual is in $(VENV)/site/index.html"

conformance: $(VENV)/.dev
	$(BIN)/python -m tests.conformance --jobs 2 --write-page --dtype float32 int64 bool float16 float64
	$(BIN)/python -m tests.conformance --jobs 2 --engine openvino
	$(BIN)/python -m tests.conformance --jobs 2 --engine reference

PROGRAMS ?= 10000
SEED ?= 1
JOBS ?= 2

differential: $(VENV)/.dev
	$(BIN)/python -m tests.differential --programs $(PROGRAMS) --seed $(SEED) --jobs $(JOBS)

sweep: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup -q -m sweep

# torchvision does not import beside the torch above, so it has an environment of its own, of about 6 GB.
detection: $(VISION_VENV)/.vision
	$(VISION_VENV)/bin/python -c 'import torchvision'
	$(VISION_VENV)/bin/python -m pytest -q -m '' tests/detection

# Needs Node. The oldest ONNX Runtime has no wheel for a Python after 3.12.
engines: $(VENV)/.dev
	$(PYTHON) -m venv $(ENGINES)/oldest
	$(ENGINES)/oldest/bin/pip install --quiet 'onnxruntime==1.17.*' 'numpy<2'
	npm install --silent --ignore-scripts --prefix $(ENGINES) onnxruntime-web
	ENGINES=$(ENGINES) $(BIN)/python -m benchmarks.engines

# Optimum needs an older transformers, so the libraries that read a hub folder have an environment of their own. Needs Node.
consumers: $(VENV)/.dev $(CONSUMERS)/.installed
	TRACEMARK_CONSUMERS=$(CONSUMERS) $(BIN)/python -m pytest -q tests/hub/test_consumers.py

# Needs Linux. Ray probes outside addresses, so it runs in a network of its own, which has only loopback.
# Its own deprecation warnings are not ours to fail on.
cluster: $(RAY_VENV)/.ray
	TRACEMARK_CLUSTER=1 RAY_USAGE_STATS_ENABLED=0 unshare --map-root-user --net \
		sh -c 'ip link set lo up && $(RAY_VENV)/bin/python -m pytest -q -o filterwarnings= tests/cluster'

# Needs Linux and gcc, but no GPU. The GPU's package of ONNX Runtime has a folder of its own, of about 400 MB.
placement: $(VENV)/.dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(CUDA_PACKAGES) \
		onnxruntime-gpu==1.32.0 'nvidia-cuda-runtime~=13.0' 'nvidia-cuda-crt~=13.0'
	$(BIN)/python -m tests.cuda $(CUDA_PACKAGES)

# Installs the last commit into scratch environments, which need the package index and about 7 GB.
installs:
	$(OLDEST_PYTHON) -m tests.installs --tests --oldest
	$(NEWEST_PYTHON) -m tests.installs --tests

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks.conversion
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.node_counts
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.fusions
	$(BIN)/python -m benchmarks.call_overhead
	$(BIN)/python -m benchmarks.loading
	$(BIN)/python -m benchmarks.debug_table
	$(BIN)/python -m benchmarks.debugger
	$(BIN)/python -m benchmarks.compare_memory
	$(BIN)/python -m benchmarks.reduce
	$(BIN)/python -m benchmarks.profile_memory
	$(BIN)/python -m benchmarks.gate
	$(BIN)/python -m benchmarks.report
	$(BIN)/python -m benchmarks.precision
	$(BIN)/python -m benchmarks.experts
	$(BIN)/python -m benchmarks.two_heads
	$(BIN)/python -m benchmarks.bundles
	$(BIN)/python -m benchmarks.large_checkpoint
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.serving_soak

# Whole jobs, beside the fastest other tools. pip compiles llama.cpp for this CPU. Needs the program flite for speech.
jobs: $(VENV)/.dev $(PEERS)/.installed
	$(BIN)/python -m benchmarks.rerank
	PYTHONPATH=$(PEERS) $(BIN)/python -m benchmarks.generate
	PYTHONPATH=$(PEERS) $(BIN)/python -m benchmarks.proposals
	PYTHONPATH=$(PEERS) $(BIN)/python -m benchmarks.transcribe

# Needs flatc 25 or later.
schemas:
	flatc --python --gen-object-api --gen-onefile -o tracemark/formats/generated tracemark/formats/*.fbs

$(VENV)/.package: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@

$(VISION_VENV)/.vision: pyproject.toml
	$(PYTHON) -m venv $(VISION_VENV)
	$(VISION_VENV)/bin/pip install --quiet $(VISION) pytest pytest-asyncio pytest-xdist --editable .
	touch $@

$(GPU_VENV)/.gpu: pyproject.toml setup.py
	$(PYTHON) -m venv $(GPU_VENV)
	TRACEMARK_ONNXRUNTIME=onnxruntime-gpu $(GPU_VENV)/bin/pip install --quiet $(TORCH) --editable '.[dev,cuda]'
	touch $@

$(RAY_VENV)/.ray: pyproject.toml setup.py
	$(PYTHON) -m venv $(RAY_VENV)
	$(RAY_VENV)/bin/pip install --quiet $(TORCH) --editable '.[hf,ray]' 'ray[data]' 'tritonclient[http]' markdown-it-py openai \
		pytest pytest-asyncio pytest-xdist
	touch $@

$(PEERS)/.installed: | $(VENV)/.dev
	$(BIN)/pip install --quiet --no-deps --target $(PEERS) ctranslate2 diskcache gguf llama-cpp-python
	touch $@

$(CONSUMERS)/.installed:
	$(PYTHON) -m venv $(CONSUMERS)
	$(CONSUMERS)/bin/pip install --quiet $(TORCH) 'optimum-onnx[onnxruntime]==0.1.0' 'transformers<4.58' \
		sentence-transformers==5.7.0 onnxruntime-genai==0.18.0
	npm install --ignore-scripts --prefix $(CONSUMERS) @huggingface/transformers@4.3.2
	touch $@
