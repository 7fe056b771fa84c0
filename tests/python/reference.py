"""The rules in float64 NumPy, written from the papers. It shares no code with the engine or with PyTorch."""

import collections
import types

import numpy as np


def _divide(x, square, o):
    inside = getattr(o, "eps_inside_root", False)
    return x / (np.sqrt(square + o.eps) if inside else np.sqrt(square) + o.eps)


def _mean(s, key, decay, x):
    s[key] = decay * s[key] + (1 - decay) * x
    return s[key]


def sgd(s, g, t, o):
    if o.momentum == 0:
        return g
    v = s["momentum_buffer"] = g if t == 1 else o.momentum * s["momentum_buffer"] + (1 - o.dampening) * g
    return o.momentum * v + g if o.nesterov else v


def nag(s, g, t, o):
    s["momentum_buffer"] = o.momentum * s["momentum_buffer"] + g
    if o.form == "difference":
        s["momentum_buffer"] += o.momentum * (g - s["prev_grad"])
        s["prev_grad"] = g
    return s["momentum_buffer"]


def adagrad(s, g, t, o):
    s["sum"] = s.get("sum", o.initial_accumulator_value) + g**2
    return _divide(g, s["sum"], o) / (1 + (t - 1) * o.lr_decay)


def rmsprop(s, g, t, o):
    square = _mean(s, "square_avg", o.alpha, g**2)
    if o.centered:
        square = square - _mean(s, "grad_avg", o.alpha, g) ** 2
    direction = _divide(g, square, o)
    if o.momentum:
        direction = s["momentum_buffer"] = o.momentum * s["momentum_buffer"] + direction
    return direction


def adadelta(s, g, t, o):
    delta = g * np.sqrt((s["acc_delta"] + o.eps) / (_mean(s, "square_avg", o.rho, g**2) + o.eps))
    _mean(s, "acc_delta", o.rho, delta**2)
    return delta


def adam(s, g, t, o):
    b1, b2 = o.betas
    m, v = _mean(s, "exp_avg", b1, g), _mean(s, "exp_avg_sq", b2, g**2)
    if o.amsgrad:
        v = s["max_exp_avg_sq"] = np.maximum(s["max_exp_avg_sq"], v)
    return _divide(m / (1 - b1**t), v / (1 - b2**t), o) if o.bias_correction else _divide(m, v, o)


def adamax(s, g, t, o):
    b1, b2 = o.betas
    s["exp_inf"] = np.maximum(b2 * s["exp_inf"], np.abs(g) + o.eps)
    return _mean(s, "exp_avg", b1, g) / (1 - b1**t) / s["exp_inf"]


def nadam(s, g, t, o):
    b1, b2 = o.betas
    m, v = _mean(s, "exp_avg", b1, g), _mean(s, "exp_avg_sq", b2, g**2)
    if o.momentum_decay is None:
        s["mu_product"] = b1**t
        ahead = (b1 * m + (1 - b1) * g) / (1 - b1**t)
    else:
        mu = b1 * (1 - 0.5 * 0.96 ** (np.arange(1, t + 2) * o.momentum_decay))
        s["mu_product"] = mu[:-1].prod()
        ahead = mu[-1] * m / (1 - mu.prod()) + (1 - mu[-2]) * g / (1 - mu[:-1].prod())
    return _divide(ahead, v / (1 - b2**t), o)


def radam(s, g, t, o):
    b1, b2 = o.betas
    m, v = _mean(s, "exp_avg", b1, g) / (1 - b1**t), _mean(s, "exp_avg_sq", b2, g**2)
    limit = 2 / (1 - b2) - 1
    rho = limit - 2 * t * b2**t / (1 - b2**t)
    if rho <= 5:
        return m
    rectifier = np.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    return rectifier * np.sqrt(1 - b2**t) * _divide(m, v, o)


def lion(s, g, t, o):
    b1, b2 = o.betas
    direction = np.sign(b1 * s["exp_avg"] + (1 - b1) * g)
    _mean(s, "exp_avg", b2, g)
    return direction


def ademamix(s, g, t, o):
    b1, b2, b3 = o.betas
    alpha = o.alpha * min(1, t / (o.t_alpha or 1))
    if o.t_beta3 and t < o.t_beta3:
        share = t / o.t_beta3
        b3 = min(b3, np.exp(np.log(b1) * np.log(b3) / ((1 - share) * np.log(b3) + share * np.log(b1))))
    m, v = _mean(s, "exp_avg", b1, g) / (1 - b1**t), _mean(s, "exp_avg_sq", b2, g**2) / (1 - b2**t)
    return _divide(m + alpha * _mean(s, "exp_avg_slow", b3, g), v, o)


DIRECTIONS = {
    rule.__name__: rule
    for rule in (sgd, nag, adagrad, rmsprop, adadelta, adam, adamax, nadam, radam, lion, ademamix)
}
DIRECTIONS["adamw"] = adam


class Reference:
    def __init__(self, rule, options, weights):
        self.direction = DIRECTIONS[rule.lower()]
        self.options = types.SimpleNamespace(**options)
        self.weights = np.array(weights, dtype=np.float64)
        self.state = collections.defaultdict(float)

    def step(self, gradient):
        """Step along gradient(weights)."""
        o, point = self.options, self.weights
        if getattr(o, "form", None) == "look-ahead":
            point = point - o.lr * o.momentum * self.state["momentum_buffer"]
        g = -gradient(point) if o.maximize else gradient(point)
        if getattr(o, "decoupled_weight_decay", self.direction in (lion, ademamix)):
            self.weights = self.weights * (1 - o.lr * o.weight_decay)
        else:
            g = g + o.weight_decay * point
        self.state["step"] += 1
        self.weights = self.weights - o.lr * self.direction(self.state, g, int(self.state["step"]), o)
