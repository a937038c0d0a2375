VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := geometry ir rules backends runtime_cuda nn
EXAMPLE := examples/bytelm
stop = { echo "error: $(1)" >&2; exit 1; }

.PHONY: demo test pytest lint bench fair gpu wheels docs golden

demo: build/bytelm.icosa
	$(BIN)/icosa run $< --prompt "def parse(" --tokens 1000 --seed 1

test: lint pytest

pytest: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# mypy needs the folders nested as they are installed, so it reads a tree of links.
lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/icosa
	ln -s "$(CURDIR)"/compiler/* $(PACKAGES:%="$(CURDIR)"/%) build/typed/icosa/
	MYPYPATH=build/typed $(BIN)/mypy -p icosa

bench: build/bytelm.icosa $(VENV)/installed
	$(BIN)/python benchmarks/run.py $<

fair: $(VENV)/installed
	$(BIN)/python benchmarks/fair_test.py

# For a GPU machine with no network, whose own Python (3.12 or newer) has PyTorch and the CUDA tools: `make wheels`
# here, then `make gpu` there, with build/wheels carried over.
wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download --quiet --dest build/wheels --no-deps --constraint constraints.txt --only-binary :all: \
		--python-version 3.12 --platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 \
		capstone charset-normalizer lark lief xxhash

gpu: PYTHON = python3
gpu:
	rm -rf build/gpu
	$(PYTHON) benchmarks/gpu_stage.py build/gpu/source
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --ignore-requires-python \
		--target build/gpu/site build/gpu/source $(wildcard build/wheels/*.whl)
	PYTHONPATH="$(CURDIR)/build/gpu/site" $(PYTHON) build/gpu/source/benchmarks/gpu.py "$(or $(OUT),build)/gpu.json"

# Rewrites the generated pages. The rules page keeps its introduction.
docs: $(VENV)/installed
	mkdir -p build
	sed '/^## /,$$d' docs/rules.md > build/rules.md
	$(BIN)/icosa explain | cat build/rules.md - > docs/rules.md
	$(BIN)/python tests/helpers/ops_page.py > build/ops.md && mv build/ops.md docs/ops.md

golden: $(VENV)/installed
	ICOSA_REWRITE_GOLDEN=1 $(BIN)/pytest tests/project/test_golden.py

.PHONY: build/bytelm.icosa
build/bytelm.icosa: $(VENV)/installed-demo
	mkdir -p build
	$(BIN)/python $(EXAMPLE)/corpus.py build/heldout.txt
	$(BIN)/icosa compile $(EXAMPLE)/checkpoint -o $@ --sheet $(EXAMPLE)/sheet.toml --data build/heldout.txt

$(VENV)/installed-demo: EXTRAS = torch
$(VENV)/installed: EXTRAS = torch,cuda,hf,dev
$(VENV)/installed-demo $(VENV)/installed: pyproject.toml constraints.txt .python-version | $(BIN)/python
	@$(BIN)/python -V | grep -qF "Python $(VERSION)." || $(call stop,$(VENV) is not Python $(VERSION): delete it)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@

$(BIN)/python:
	@$(PYTHON) -V > /dev/null 2>&1 || \
		$(call stop,$(PYTHON) was not found: get Python $(VERSION) from python.org or with uv python install $(VERSION))
	$(PYTHON) -m venv $(VENV)
