# Needs Python 3.11 or later and a C++20 compiler. Everything else is installed into .venv.

PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Packages are installed with no bytecode, so without a cache each process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

SOURCES := CMakeLists.txt pyproject.toml $(shell find cmake include src python/bindings -type f)
CPP_FILES = $(shell git ls-files -co --exclude-standard '*.cpp' '*.hpp')
FLAGS = -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DTHALWEG_WERROR=$(if $(CI),ON,OFF)
CONFIGURE = .venv/bin/cmake -S . -G Ninja $(FLAGS)
# Ninja cannot use make's job server, and would print an error about it.
BUILD = MAKEFLAGS= .venv/bin/cmake --build
# pip and the C++ targets share build/cpp, so the library is compiled once.
PIP_BUILD = --no-build-isolation -C build-dir=build/cpp $(FLAGS:-D%=-Ccmake.define.%)

.PHONY: demo test test-cpp test-python sanitize lint format bench benchmarks wheel clean

demo: .venv/demo.stamp
	.venv/bin/python -m examples.rules_demo
	.venv/bin/python -m examples.plane_demo

# The Python packages download while the C++ tests run.
test:
	$(MAKE) -j 2 test-cpp .venv/test.stamp
	$(MAKE) test-python

test-cpp: .venv/built.stamp
	$(CONFIGURE) -B build/cpp -DTHALWEG_TESTS=ON
	$(BUILD) build/cpp
	OMP_WAIT_POLICY=passive .venv/bin/ctest --test-dir build/cpp --output-on-failure -j $(shell nproc)

test-python: .venv/test.stamp
	$(CONFIGURE) -B build/cpp -DTHALWEG_TESTS=ON
	$(BUILD) build/cpp -t thalweg_mock_driver
	.venv/bin/python -m pytest -n auto --maxprocesses 8

# The mock checks kernels' accesses itself, so the tests that only add kernels are left out. So are loops that
# this processor cannot run.
sanitize: .venv/tools.stamp
	$(CONFIGURE) -B build/sanitize -DTHALWEG_TESTS=ON -DCMAKE_BUILD_TYPE=None \
	  -DTHALWEG_AVX512=$(if $(shell grep -m 1 -ow avx512bw /proc/cpuinfo),ON,OFF) \
	  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
	$(BUILD) build/sanitize -t thalweg_tests thalweg_every_rule
	build/sanitize/tests/cpp/thalweg_tests --gtest_brief=1 --gtest_filter='-Filters.*/cuda:MockDriver.TheOrder*'
	build/sanitize/tests/cpp/thalweg_every_rule cpu

# Also needs clang-format and clang-tidy 14, and what the C++ examples and benchmarks need.
lint: .venv/lint.stamp
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy
	clang-format --dry-run --Werror $(CPP_FILES)
	.ci/tidy

format: .venv/lint.stamp
	.venv/bin/ruff format
	clang-format -i $(CPP_FILES)

# The main step tables. For others: make bench BENCH="--all", or BENCH="--only rules --shapes gpt2"
bench: .venv/demo.stamp benchmarks
	.venv/bin/python -m benchmarks $(BENCH)

benchmarks: .venv/built.stamp
	$(CONFIGURE) -B build/cpp -DTHALWEG_BENCHMARKS=ON
	$(BUILD) build/cpp

wheel: .venv/tools.stamp
	rm -rf dist
	.venv/bin/pip wheel . --no-deps $(PIP_BUILD) -w dist

clean:
	rm -rf .venv build dist out

.venv/tools.stamp:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install cmake ninja nanobind scikit-build-core
	touch $@

.venv/built.stamp: $(SOURCES) | .venv/tools.stamp
	MAKEFLAGS= .venv/bin/pip install --no-deps $(PIP_BUILD) -e .
	touch $@

# An extra of the package that is now installed. Most of it is never imported, so it is not byte-compiled.
.venv/%.stamp: .venv/built.stamp
	.venv/bin/pip install --no-compile "thalweg[$*]"
	touch $@
