# `make help` lists the targets.

BUILD ?= $(if $(filter 1,$(SANITIZE)),build-sanitize,build$(if $(filter thread,$(SANITIZE)),-thread))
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

# LLAMA_CPP and GPU each stay as they were last given, and giving either replaces the other.
ifeq ($(origin LLAMA_CPP) $(origin GPU),undefined undefined)
LLAMA_CPP := $(shell cat "$(BUILD)/llama-cpp.txt" 2>/dev/null)
else ifneq ($(and $(LLAMA_CPP),$(GPU)),)
$(error GPU picks a package of llama.cpp, which LLAMA_CPP does without; give only one)
endif
override LLAMA_CPP := $(patsubst ~/%,$(HOME)/%,$(LLAMA_CPP))
LLAMA_PACKAGE := $(if $(GPU),.deps/.llama-$(GPU),$(or $(wildcard .deps/.llama-*),.deps/.llama-auto))
LLAMA_DEPS := $(if $(LLAMA_CPP),,$(LLAMA_PACKAGE))
# The tests use parts of llama.cpp's interface that Caravan does not, and that change more often.
TARGET := $(if $(LLAMA_CPP),caravan,all)
test bench accuracy: TARGET := all

THREADED_TESTS := cpu_engine_test cpu_pool_test test_backend test_link test_session

PREFIX ?= /usr/local
install uninstall: export INSTALL_PREFIX := $(patsubst ~/%,$(HOME)/%,$(PREFIX))
configure: export CHOSEN_LLAMA_CPP := $(LLAMA_CPP)

.PHONY: build compiler configure relocatable install uninstall package
.PHONY: demo test races soak bench accuracy format tidy lint macos clean help

build: configure ## Build build/bin/caravan (the default) [GPU=cuda|metal|vulkan|none|auto] [LLAMA_CPP=dir]
	@$(BIN)/cmake --build "$(BUILD)" --target $(TARGET)

install: relocatable ## Install Caravan and what it needs to run [PREFIX=/usr/local] [DESTDIR=dir]
	@$(PYTHON) -B -m scripts.package install "$$INSTALL_PREFIX"

uninstall: ## Remove what `make install` put there [PREFIX=/usr/local] [DESTDIR=dir]
	@packaging/install.sh --uninstall "$$INSTALL_PREFIX"

package: relocatable ## Make an archive in build/ that runs wherever it is unpacked
	@$(PYTHON) -B -m scripts.package archive "$(BUILD)"

demo: build ## Stream an answer from a model split over two local workers [MODEL=file.gguf]
	@$(PYTHON) -m scripts.demo $(if $(MODEL),"$(MODEL)")

test: build $(VULKAN_DEPS) ## Run every test [SANITIZE=1 for ASan and UBSan] [WERROR=1] [PYTEST_ARGS=..]
	@$(PYTHON) -m tools.models >/dev/null
	$(BIN)/ctest --test-dir "$(BUILD)" --output-on-failure --no-tests=error -j 2
	$(PYTHON) -m pytest $(PYTEST_ARGS)

bench: build ## Measure speed and memory [BENCH_ARGS=--help] [PEER_LIBS=dir] [PEER_SERVER=command]
	@$(PYTHON) -u -m bench.speed $(BENCH_ARGS)

races: export TSAN_OPTIONS := halt_on_error=1 atexit_sleep_ms=0 suppressions="$(CURDIR)/tests/races.supp"
races: export CARAVAN_BUILD := $(abspath build-thread)
races: ## Run the tests of threaded code under ThreadSanitizer
	@$(MAKE) --no-print-directory SANITIZE=thread TARGET="caravan driver mock-gpu client-aids $(THREADED_TESTS)"
	$(BIN)/ctest --test-dir build-thread --output-on-failure --no-tests=error -j 2 \
		-R '^(cpu_(engine|pool)|test_(backend|link|session))$$'
	$(PYTHON) -m pytest --numprocesses 2 tests/test_races.py

soak: build ## Inflict 200 random faults on three workers; needs root [SOAK_ARGS=--help]
	@$(PYTHON) -u -m tests.soak $(SOAK_ARGS)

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

macos: $(LLAMA_PACKAGE) $(VERBS_DEPS) $(CROSS_DEPS) ## On Linux, check that everything compiles and links for arm64 macOS
	scripts/check-macos build/macos

clean: ## Remove what was built; keep .deps/ and .models/
	rm -rf build build-sanitize build-thread .mypy_cache .pytest_cache .ruff_cache

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-9s %s\n", $$1, $$2 }' Makefile

configure: $(DEPS) $(LLAMA_DEPS) $(VERBS_DEPS) $(MDNS_DEPS)
	@$(BIN)/cmake -S . -B "$(BUILD)" -G Ninja -DCMAKE_MAKE_PROGRAM="$(CURDIR)/$(BIN)/ninja" \
		-DCMAKE_PREFIX_PATH="$(CURDIR)/.deps" -DCARAVAN_SANITIZE=$(or $(SANITIZE),0) \
		-DCARAVAN_WERROR=$(or $(WERROR),0) -DLLAMA_CPP="$$CHOSEN_LLAMA_CPP" >/dev/null

relocatable: configure
	@$(BIN)/cmake --build "$(BUILD)" --target relocatable

compiler:
	@scripts/check-compiler

$(DEPS): environments/build.txt | compiler
	@scripts/install-packages $< $(@D)
	@touch $@

.deps/.llama-%: environments/llama.txt | $(DEPS)
	@scripts/install-llama "$*" $(@D)

.deps/envs/%/.installed: environments/%.txt | $(DEPS)
	@scripts/install-packages $< $(@D)
	@touch $@
