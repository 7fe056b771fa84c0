"""A configuration as its own library loads it: with defaults filled in, and old keys renamed."""

import copy
import importlib
import inspect
import json
import warnings
from typing import Any

Config = dict[str, Any]


def library_of(config: Config) -> str | None:
    keys = {"peft_type": "peft", "model_type": "transformers", "_class_name": "diffusers"}
    return next((library for key, library in keys.items() if isinstance(config.get(key), str)), None)


def as_loaded(config: Config) -> Config | None:
    """None if its library is not installed, lacks its class or rejects it. No code in the folder runs."""
    if (name := library_of(config)) is None:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = _LOADERS[name](importlib.import_module(name), copy.deepcopy(config))
    except Exception:
        return None
    return dict(
        json.loads(json.dumps(loaded, default=lambda odd: sorted(odd) if isinstance(odd, set) else str(odd)))
    )


def _by_transformers(library: Any, config: Config) -> Any:
    kind = library.CONFIG_MAPPING[config["model_type"]]
    # Every model reads `is_causal`, which no class declares. A type may have aliases.
    return {"is_causal": True} | kind.from_dict(config).to_dict() | {"model_type": kind.model_type}


def _by_peft(library: Any, config: Config) -> Any:
    return library.PeftConfig.from_peft_type(**config).to_dict()


def _by_diffusers(library: Any, config: Config) -> Any:
    arguments = inspect.signature(getattr(library, config["_class_name"])).parameters.values()
    loaded = {
        one.name: config.get(one.name, one.default) for one in arguments if one.default is not one.empty
    }
    if config["_class_name"].startswith("FlowMatch") or loaded.get("prediction_type") == "flow_prediction":
        loaded["prediction_type"] = "flow_prediction"
    return loaded


_LOADERS = {"transformers": _by_transformers, "peft": _by_peft, "diffusers": _by_diffusers}
