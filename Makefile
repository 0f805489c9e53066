PYTHON ?= python3
BIN := .venv/bin
PROTOC := $(BIN)/python -m grpc_tools.protoc -I . tandem/protos/inference.proto

.PHONY: install demo test test-heavy lint protos constraints

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	torch=$$($(BIN)/python scripts/pick_torch.py) && $(BIN)/pip install --no-deps $$torch
	$(BIN)/pip install -c constraints.txt -e '.[dev]' -e examples/plugin
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-heavy: install
	tests/heavy/run

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@out=$$(mktemp -d) && trap 'rm -r "$$out"' EXIT \
	  && $(PROTOC) --python_out=$$out --pyi_out=$$out --grpc_python_out=$$out \
	  && for file in $$out/tandem/protos/*; do diff -u protos/$${file##*/} $$file || { echo "run: make protos"; exit 1; }; done

protos: install
	$(PROTOC) --python_out=. --pyi_out=. --grpc_python_out=.
	$(BIN)/python scripts/write_options.py > cluster/client/options.py

# Pins what .venv holds now. The CUDA libraries follow from the torch build, so they stay out.
constraints:
	{ echo '# The versions that CI tests, and `make install` installs. `make constraints` writes this file.'; \
	  $(BIN)/pip list --format=freeze --exclude-editable | sed 's/+.*//' | grep -viE '^(pip|setuptools|nvidia-.*|cuda-.*)=='; \
	} > constraints.txt
