"""Runs a module with the mock as its GPU: `python -m mock_gpu benchmarks --device cuda`."""

import runpy
import sys

import mock_gpu

del sys.argv[0]
with mock_gpu.gpu(is_announced=True):
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
