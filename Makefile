PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-slow test-models lint bench bench-large interop interop-aimet interop-exporters test-phone bench-phone

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps executorch==1.6.0
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

test-models: $(READY)
	$(BIN)/pytest -m models

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.answers

# The rest of the table in docs/figures.md. It needs 42 GB of disk, and about half an hour.
bench-large: $(READY) .exporters/optimum/.ready
	$(BIN)/python -m benchmarks.answers fp32 q4 granite
	$(BIN)/python -m benchmarks.answers vocabulary 7b --rounds 1

# qai-hub-models cannot share our environment, and its export takes torch 2.10 only. Needs micromamba.
.venv-interop/.ready: tests/interop/requirements.txt
	test -d .venv-interop || micromamba create -y -p ./.venv-interop -c conda-forge \
		python=3.11 pip 'pytorch-cpu=2.10' 'torchvision=*=cpu*'
	.venv-interop/bin/python -m pip install --quiet -r $<
	.venv-interop/bin/python -m pip install --quiet --no-deps qai-hub-models==0.65.0 qai-hub-models-cli==0.65.0
	touch $@

interop: $(READY) .venv-interop/.ready
	.venv-interop/bin/python tests/interop/export_with_qai_hub_models.py build/interop/bundle
	$(BIN)/qnn-runner parity build/interop/bundle --model HuggingFaceTB/SmolLM2-135M-Instruct \
		--chunk 32 --context 128 -o build/interop/report

# These exporters each need another transformers or none of ours, so each goes into a folder of its own.
.exporters/%/.ready: tests/interop/%-requirements.txt $(READY)
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) -r $<
	touch $@

interop-exporters: .exporters/executorch/.ready .exporters/hub/.ready
interop-exporters: .venv-interop/.ready .exporters/olive/.ready .exporters/optimum/.ready .exporters/gemma4/.ready
	$(BIN)/pytest -m exporters

# aimet-onnx would pull in a CUDA build of torch, so it and what it imports go into a folder of their own.
.aimet/.ready: tests/interop/aimet-requirements.txt $(READY)
	$(BIN)/pip install --quiet --upgrade --no-deps --target .aimet -r $<
	touch $@

interop-aimet: .aimet/.ready
	PYTHONPATH=.aimet $(BIN)/pytest -m aimet

# A real adbd from Debian, and ONNX Runtime's C header from conda-forge. Needs root on x86 Debian 12, and micromamba.
.phone/.ready:
	tests/android_push/rig/fetch.sh .phone
	micromamba create -q -y -p ./.phone/onnxruntime -c conda-forge --no-deps 'onnxruntime-cpp>=1.24=*_cpu'
	touch $@

test-phone: $(READY) .phone/.ready .llama/.ready
	tests/android_push/rig/isolated.sh .phone $(BIN)/pytest tests/android_push
	ORT_HEADERS=.phone/onnxruntime/include $(BIN)/pytest tests/qnn_runner/test_host_code.py -k c_api

bench-phone: $(READY) .phone/.ready
	tests/android_push/rig/isolated.sh .phone $(BIN)/python -m benchmarks.adb_overhead

# The real llama.cpp, from conda-forge. Needs micromamba.
.llama/.ready:
	micromamba create -q -y -p ./.llama -c conda-forge 'llama.cpp=9222=cpu*'
	touch $@

.PHONY: test-llama
test-llama: $(READY) .llama/.ready
	$(BIN)/pytest --numprocesses 2 -m llama

# Genie of two releases, with configs by qai-hub-models. `interop-exporters` runs these tests too.
.PHONY: interop-genie
interop-exporters interop-genie: .exporters/genie/.ready
interop-genie:
	$(BIN)/pytest -m exporters tests/interop/test_genie_releases.py
