"""Builds our optimizer from a `Trainer`'s arguments."""

import ast
import inspect
from typing import Any

from torch import nn

from thalweg import optim

_LEAN = {"state_bits": 8, "master_weights": False}
_BY_NAME: dict[str, tuple[type[Any], dict[str, Any]]] = {
    "adamw_torch": (optim.AdamW, {}),
    "adamw_torch_fused": (optim.AdamW, {}),
    "adamw_torch_8bit": (optim.AdamW8bit, {}),
    "adamw_bnb_8bit": (optim.AdamW8bit, {}),
    "adamw_8bit": (optim.AdamW8bit, {}),
    "paged_adamw_8bit": (optim.PagedAdamW8bit, {}),
    "paged_adamw_32bit": (optim.PagedAdamW8bit, {"state_bits": 32}),
    "ademamix": (optim.AdEMAMix8bit, {"state_bits": 32}),
    "ademamix_8bit": (optim.AdEMAMix8bit, {}),
    "paged_ademamix_8bit": (optim.PagedAdEMAMix8bit, {}),
    "paged_ademamix_32bit": (optim.PagedAdEMAMix8bit, {"state_bits": 32}),
    "lion_8bit": (optim.Lion8bit, {}),
    "lion_32bit": (optim.Lion8bit, {"state_bits": 32}),
    "paged_lion_8bit": (optim.PagedLion8bit, {}),
    "paged_lion_32bit": (optim.PagedLion8bit, {"state_bits": 32}),
    "adafactor": (optim.Adafactor, {"scale_parameter": False}),
    "adagrad": (optim.Adagrad, {}),
    "sgd": (optim.SGD, {}),
    "rmsprop": (optim.RMSprop, {}),
    "rmsprop_bnb": (optim.RMSprop, {"master_weights": False}),
    "rmsprop_bnb_32bit": (optim.RMSprop, {"master_weights": False}),
    "rmsprop_bnb_8bit": (optim.RMSprop, _LEAN),
    "schedule_free_adamw": (optim.AdamWScheduleFree, {}),
}
_OF_MUON_GROUPS = "adamw_lr", "head", "include", "exclude", "split"
_OF_TORCHAO = "block_size", "bf16_stochastic_round"
"""We have blocks of our own, and always round so."""


class Builder:
    """`choice` is "auto" or one of our classes. `options` are for that, and overrule the arguments."""

    def __init__(self, choice: Any, options: dict[str, Any], args: Any) -> None:
        self._choice, self._options = choice, options
        self._kind_and_options(args)

    def _kind_and_options(self, args: Any) -> tuple[type[Any], dict[str, Any]]:
        name = getattr(args.optim, "value", args.optim)
        if self._choice == "auto":
            if name not in _BY_NAME:
                raise ValueError(f"Thalweg has no optimizer for optim={name!r}. It has {', '.join(_BY_NAME)}")
            kind, preset = _BY_NAME[name]
        elif (
            isinstance(self._choice, type)
            and issubclass(self._choice, optim.Optimizer)
            and hasattr(self._choice, "record")
        ):
            kind, preset = self._choice, {}
        else:
            raise TypeError(
                f'optimizer is {self._choice!r:.60}; it must be "auto", or a class from thalweg.optim'
            )
        if issubclass(kind, optim.Muon):  # With this, one rate suits Muon and its AdamW.
            preset = {"adjust_lr_fn": "match_rms_adamw", "adamw_lr": None} | preset
        options = _taken_by(kind, args, self._choice) | preset | _parsed(args.optim_args or "")
        if issubclass(kind, optim.AdEMAMix):  # The trainer has these names for its betas.
            options["betas"] = tuple(
                options.pop(f"beta{n}", beta) for n, beta in enumerate(options["betas"], 1)
            )
        return kind, options

    def as_class(self, args: Any, model: nn.Module) -> type[Any]:
        """The trainer hands its groups only to a subclass of `Optimizer`."""
        build = {"__new__": lambda _, groups, **given: self._build(groups, given, args, model)}
        return type("Thalweg", (optim.Optimizer,), build)

    def _build(self, groups: Any, given: dict[str, Any], args: Any, model: nn.Module) -> Any:
        """`groups` are the trainer's, with and without weight decay. `given` are its options for AdamW."""
        kind, options = self._kind_and_options(args)
        usual = {
            "lr": args.learning_rate,
            "betas": (args.adam_beta1, args.adam_beta2),
            "eps": args.adam_epsilon,
        }
        options |= {name: value for name, value in given.items() if value != usual.get(name)} | self._options
        if issubclass(kind, optim.Muon):
            chosen = {name: options.pop(name) for name in _OF_MUON_GROUPS if name in options}
            groups = optim.muon_groups(model, **chosen)
            for group in (group for group in groups if not group["use_muon"]):
                group.update(betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon)
        elif "weight_decay" in self._options and groups:
            groups[0]["weight_decay"] = options["weight_decay"]
        return kind(groups, **options)


def _taken_by(kind: type[Any], args: Any, choice: Any) -> dict[str, Any]:
    """Those of the arguments that this class has. Only Adam's relatives mean the same by `eps`."""
    has = {name: one.default for name, one in inspect.signature(kind).parameters.items()} | dict(
        getattr(kind, "default_options", {})
    )
    options = {"lr": args.learning_rate} | (
        {"weight_decay": args.weight_decay} if "weight_decay" in has else {}
    )
    if "betas" in has:
        options["betas"] = args.adam_beta1, args.adam_beta2, *has["betas"][2:]
        options |= {"eps": args.adam_epsilon} if "eps" in has else {}
    if "warmup_steps" in has and choice == "auto":
        options["warmup_steps"] = args.warmup_steps
    return options


def _parsed(optim_args: str) -> dict[str, Any]:
    """As in "momentum=0.9, nesterov=True"."""

    def value(text: str) -> Any:
        try:
            return ast.literal_eval(text.capitalize() if text.isalpha() else text)
        except (SyntaxError, ValueError):
            return text

    pairs = (pair.partition("=")[::2] for pair in optim_args.replace(" ", "").split(",") if pair)
    return {name: value(text) for name, text in pairs if name not in _OF_TORCHAO}
