# `make help` lists the targets.

BUILD ?= $(if $(filter 1,$(SANITIZE)),build-sanitize,build)
export CARAVAN_BUILD := $(abspath $(BUILD))

BIN := .deps/bin
PYTHON := $(BIN)/python
DEPS := .deps/.installed
LINT_DEPS := .deps/envs/lint/.installed
# macOS has the verbs headers in its SDK.
VERBS_DEPS := $(if $(filter Linux,$(shell uname)),.deps/envs/verbs/.installed)
MDNS_DEPS := $(if $(filter Linux,$(shell uname)),.deps/envs/mdns/.installed)
CROSS_DEPS := .deps/envs/cross/.installed
VULKAN_DEPS := .deps/envs/vulkan/.installed

.PHONY: build compiler configure demo test bench accuracy format tidy lint macos clean help

build: configure ## Install the dependencies into .deps/ and build build/bin/caravan (the default)
	@$(BIN)/cmake --build "$(BUILD)"

demo: build ## Stream an answer from a model split over two local workers [MODEL=file.gguf]
	@$(PYTHON) -m scripts.demo $(if $(MODEL),"$(MODEL)")

test: build $(VULKAN_DEPS) ## Run every test [SANITIZE=1 for ASan and UBSan] [WERROR=1] [PYTEST_ARGS=..]
	@$(PYTHON) -m tools.models >/dev/null
	$(BIN)/ctest --test-dir "$(BUILD)" --output-on-failure --no-tests=error
	$(PYTHON) -m pytest $(PYTEST_ARGS)

bench: build ## Measure speed and memory [BENCH_ARGS=--help] [PEER_LIBS=dir] [PEER_SERVER=command]
	@$(PYTHON) -u -m bench.speed $(BENCH_ARGS)

accuracy: build ## Measure divergence from a local run [BENCH_ARGS=--help] [MODEL=file.gguf] [PEER_LIBS=dir]
	@$(PYTHON) -m bench.accuracy $(if $(MODEL),--model "$(MODEL)") $(BENCH_ARGS)

format: $(LINT_DEPS) ## Format the C and Python sources [FILES=..]
	@scripts/lint format $(FILES)

tidy: configure $(LINT_DEPS) ## Run clang-tidy [FILES=..]
	@scripts/lint tidy $(FILES)

lint: configure $(LINT_DEPS) ## Check formatting, and run ruff, mypy and clang-tidy
	scripts/lint check-format
	scripts/lint python
	scripts/lint tidy

macos: $(DEPS) $(VERBS_DEPS) $(CROSS_DEPS) ## On Linux, check that everything compiles and links for arm64 macOS
	scripts/check-macos build/macos

clean: ## Remove what was built; keep .deps/ and .models/
	rm -rf build build-sanitize .mypy_cache .pytest_cache .ruff_cache

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-9s %s\n", $$1, $$2 }' Makefile

configure: $(DEPS) $(VERBS_DEPS) $(MDNS_DEPS)
	@$(BIN)/cmake -S . -B "$(BUILD)" -G Ninja -DCMAKE_MAKE_PROGRAM="$(CURDIR)/$(BIN)/ninja" \
		-DCMAKE_PREFIX_PATH="$(CURDIR)/.deps" -DCARAVAN_SANITIZE=$(or $(SANITIZE),0) \
		-DCARAVAN_WERROR=$(or $(WERROR),0) >/dev/null

compiler:
	@scripts/check-compiler

$(DEPS): environments/build.txt | compiler
	@scripts/install-packages $< $(@D)
	@touch $@

.deps/envs/%/.installed: environments/%.txt | $(DEPS)
	@scripts/install-packages $< $(@D)
	@touch $@
