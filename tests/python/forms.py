"""The one table of rules that drives the tests."""

import dataclasses

import pytest
import torch

import thalweg


@dataclasses.dataclass(frozen=True)
class Form:
    name: str
    rule: str
    options: dict
    known: tuple = ()
    """θ after 1, 3 and 20 steps on θ² from 1, with lr = 0.1, momenta of 0.9 and ε = 0.01."""

    @property
    def in_pytorch(self):
        ours = {"eps_inside_root", "bias_correction"} & self.options.keys()
        constant_nadam = self.options.get("momentum_decay", 0) is None
        return hasattr(torch.optim, self.rule) and not ours and not constant_nadam

    @property
    def looks_ahead(self):
        return self.rule == "NAG" and "form" not in self.options

    def make(self, params, **more):
        return getattr(thalweg.optim, self.rule)(params, **(self.options | more))

    def make_stock(self, params, **more):
        return getattr(torch.optim, self.rule)(params, **(self.options | {"foreach": False} | more))


EPS = {"eps": 0.01}
INSIDE = {"eps": 0.01, "eps_inside_root": True}
RAW = {"eps": 0.01, "bias_correction": False}
MOMENTUM = {"momentum": 0.9}

FORMS = [
    Form("descent", "SGD", {}, (0.8, 0.512, 0.011529215)),
    Form("momentum", "SGD", MOMENTUM, (0.8, 0.062, -0.349252617)),
    Form("look-ahead", "NAG", MOMENTUM, (0.8, 0.17792, -0.035818408)),
    Form("nesterov", "SGD", MOMENTUM | {"nesterov": True}, (0.62, -0.108352, -0.039497454)),
    Form("difference", "NAG", MOMENTUM | {"form": "difference"}, (0.62, -0.108352, -0.039497454)),
    Form("adagrad", "Adagrad", EPS, (0.900497512, 0.781323135, 0.377900472)),
    Form("adagrad-inside", "Adagrad", INSIDE, (0.900124766, 0.780643021, 0.376793272)),
    Form("rmsprop", "RMSprop", EPS | {"alpha": 0.9}, (0.688694408, 0.376235686, 0.000097927)),
    Form("rmsprop-inside", "RMSprop", INSIDE | {"alpha": 0.9}, (0.687652476, 0.374283552, 0.000097164)),
    Form("adadelta", "Adadelta", EPS, (0.968765248, 0.905812942, 0.467314167)),
    Form("adam", "Adam", EPS, (0.900497512, 0.703136163, -0.269705999)),
    Form("adam-inside", "Adam", INSIDE, (0.900124766, 0.701996159, -0.270399908)),
    Form("adam-uncorrected", "Adam", RAW, (0.726945881, -0.041104279, -0.231891052)),
    Form("adamax-paper", "Adamax", {"eps": 0}, (0.9, 0.715499472, -0.093283149)),
    Form("nadam-constant", "NAdam", EPS | {"momentum_decay": None}, (0.810945274, 0.559103911, -0.183398563)),
    Form("amsgrad-paper", "Adam", RAW | {"amsgrad": True}, (0.726945881, -0.041104279, -0.231801042)),
    Form("amsgrad", "Adam", EPS | {"amsgrad": True}, (0.900497512, 0.703136163, -0.269677493)),
    Form("dampened", "SGD", MOMENTUM | {"dampening": 0.3}),
    Form("adagrad-decayed", "Adagrad", {"lr_decay": 0.01, "initial_accumulator_value": 0.25}),
    Form("rmsprop-momentum", "RMSprop", {"momentum": 0.5}),
    Form("rmsprop-centered", "RMSprop", {"centered": True, "momentum": 0.5, "alpha": 0.9}),
    Form("adamw", "AdamW", {}),
    Form("adamax", "Adamax", {}),
    Form("nadam", "NAdam", {}),
    Form("nadam-frozen", "NAdam", {"momentum_decay": 0, "decoupled_weight_decay": True}),
    Form("radam", "RAdam", {}),
    Form("lion", "Lion", {}),
    Form("ademamix", "AdEMAMix", {"betas": (0.9, 0.999, 0.99), "t_alpha": 20, "t_beta3": 30}),
]


def for_forms(keep=lambda form: True):
    return pytest.mark.parametrize("form", [form for form in FORMS if keep(form)], ids=lambda form: form.name)


every_form = for_forms()


def parameter(values, device="cpu", dtype=None):
    return torch.nn.Parameter(torch.as_tensor(values, dtype=dtype).detach().to(device, copy=True))


def step(optimizer, *grads):
    """Step with these gradients, one for each parameter. A closure suits every form."""

    def closure():
        params = [param for group in optimizer.param_groups for param in group["params"]]
        for param, grad in zip(params, grads, strict=True):
            param.grad = None if grad is None else torch.empty_like(param).copy_(torch.as_tensor(grad))

    optimizer.step(closure)


def snapshot(optimizer):
    """Copies of all weights and state."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [
        {"weight": param.detach().clone()} | {k: v.clone() for k, v in optimizer.state.get(param, {}).items()}
        for param in params
    ]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
