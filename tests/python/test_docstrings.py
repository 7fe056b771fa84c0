"""Every public class and function says what its arguments are, and has an example that runs."""

import dataclasses
import doctest
import importlib
import inspect
import re

import pytest
import torch

import thalweg

MODULES = ["", ".optim", ".averaging", ".checkpoints", ".plane", ".plot"]
INTEGRATIONS = [".integrations.transformers", ".integrations.lightning"]


def public(module):
    for thing in (getattr(module, name) for name in module.__all__):
        if not inspect.ismodule(thing):
            yield thing


def is_made_by_us(thing):
    """Users get these, and do not call them."""
    others = (Exception, tuple)
    return inspect.isclass(thing) and (
        dataclasses.is_dataclass(thing) or issubclass(thing, others) or thing.__name__ == "Average"
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MODULES + INTEGRATIONS)
def test_arguments_are_named_and_examples_run(name, tmp_path, monkeypatch):
    if name in INTEGRATIONS:
        pytest.importorskip(name.rpartition(".")[2])
    for thing in public(importlib.import_module(f"thalweg{name}")):
        assert ">>>" in thing.__doc__, thing
        if not is_made_by_us(thing):
            arguments = inspect.signature(thing).parameters
            assert [one for one in arguments if not re.search(rf"\b{one}\b", thing.__doc__)] == [], thing
        members = vars(thing).items() if inspect.isclass(thing) else ()
        methods = [getattr(thing, key) for key, one in members if key[0] != "_" and inspect.isroutine(one)]
        for number, each in enumerate([thing, *methods]):
            text = inspect.getdoc(each)
            assert text, each
            (folder := tmp_path / f"{thing.__name__}-{number}").mkdir()
            monkeypatch.chdir(folder)
            test = doctest.DocTestParser().get_doctest(
                text, {"torch": torch, "thalweg": thalweg}, str(each), None, 0
            )
            assert doctest.DocTestRunner().run(test).failed == 0, each
