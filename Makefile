# Needs Python 3.11 or later and a C++20 compiler. Everything else is installed into .venv.

PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

SOURCES := CMakeLists.txt pyproject.toml $(shell find cmake include src python/bindings -type f)
CPP_FILES = $(shell git ls-files -co --exclude-standard '*.cpp' '*.hpp')
CONFIGURE = .venv/bin/cmake -S . -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON $(CMAKE_FLAGS)

.PHONY: demo test test-cpp test-python sanitize lint format bench wheel clean

demo: .venv/demo.stamp
	.venv/bin/python -m examples.rules_demo
	.venv/bin/python -m examples.plane_demo

test: test-cpp test-python

test-cpp: .venv/tools.stamp
	$(CONFIGURE) -B build/cpp -DTHALWEG_TESTS=ON
	.venv/bin/cmake --build build/cpp
	.venv/bin/ctest --test-dir build/cpp --output-on-failure

test-python: .venv/test.stamp
	$(CONFIGURE) -B build/cpp -DTHALWEG_TESTS=ON
	.venv/bin/cmake --build build/cpp -t thalweg_stand_in
	.venv/bin/python -m pytest

sanitize: .venv/tools.stamp
	$(CONFIGURE) -B build/sanitize -DTHALWEG_TESTS=ON -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
	.venv/bin/cmake --build build/sanitize -t thalweg_tests
	build/sanitize/tests/cpp/thalweg_tests --gtest_brief=1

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
bench: .venv/demo.stamp
	$(CONFIGURE) -B build/cpp -DTHALWEG_BENCHMARKS=ON
	.venv/bin/cmake --build build/cpp -t thalweg_limit
	.venv/bin/python -m benchmarks $(BENCH)

wheel: .venv/tools.stamp
	.venv/bin/pip wheel . --no-deps --no-build-isolation -w dist -C build-dir=build/wheel

clean:
	rm -rf .venv build dist out

.venv/tools.stamp:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install cmake ninja nanobind scikit-build-core
	touch $@

# One of the extras in pyproject.toml, with the package itself built in place.
.venv/%.stamp: $(SOURCES) | .venv/tools.stamp
	.venv/bin/pip install --no-build-isolation -C build-dir=build/python -e ".[$*]"
	touch $@
