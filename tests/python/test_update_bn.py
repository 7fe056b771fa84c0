import copy

import pytest
import torch
from torch import nn

from forms import assert_identical
from thalweg import update_bn


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def statistics(layer):
    return layer.running_mean.item(), layer.running_var.item()


def test_one_batch(device):
    layer = nn.BatchNorm1d(1).to(device).eval()
    layer.running_mean.fill_(torch.nan)
    update_bn([(column(4, 6), "labels")], layer)
    assert (statistics(layer), layer.training, layer.momentum) == ((5, 2), False, 0.1)


def test_batches_weigh_by_their_size():
    layer = nn.BatchNorm1d(1)
    update_bn([column(4, 6), column(1, 1, 1, 3, 3, 3)], layer)
    assert statistics(layer) == pytest.approx(((2 * 5 + 6 * 2) / 8, (2 * 2 + 6 * 1.2) / 8))


def test_equal_batches_give_pytorchs_result():
    ours = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.BatchNorm1d(12))
    theirs, batches = copy.deepcopy(ours), list(torch.randn(5, 8, 2, 3, 3))
    update_bn(batches, ours)
    torch.optim.swa_utils.update_bn(batches, theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_bfloat16_statistics_do_not_stall():
    layer = nn.BatchNorm1d(1).bfloat16()
    update_bn([column(0, 2).bfloat16()] * 600 + [column(1, 3).bfloat16()] * 600, layer)
    assert statistics(layer) == (1.5, 2)


def test_dict_batches_need_a_callback():
    layer, batches = nn.BatchNorm1d(1), [{"input": column(4, 6)}]
    with pytest.raises(TypeError, match="forward="):
        update_bn(batches, layer)
    update_bn(batches, layer, forward=lambda model, batch: model(**batch))
    assert statistics(layer) == (5, 2)


def failing():
    yield column(4, 6)
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("loader", "error"), [(list, ValueError), (lambda: iter(()), ValueError), (failing, OSError)]
)
def test_after_an_error_the_model_is_as_it_was(loader, error):
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=0.3), nn.BatchNorm1d(1, momentum=None))
    model(column(1, 9))
    model[0].eval()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=r"loader is empty|disk"):
        update_bn(loader(), model)
    assert_identical(model.state_dict(), before)
    assert [(layer.momentum, layer.training, len(layer._forward_hooks)) for layer in model] == [
        (0.3, False, 0),
        (None, True, 0),
    ]


def test_only_the_statistics_of_layers_that_ran_change():
    model = nn.ModuleList(
        [nn.utils.parametrizations.spectral_norm(nn.Linear(30, 30)), *map(nn.BatchNorm1d, (30, 30))]
    )
    model[2].running_mean.fill_(7)
    before = copy.deepcopy(model.state_dict())
    update_bn([torch.randn(4, 30)], model, forward=lambda m, batch: m[1](m[0](batch)))
    changed = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert changed == {"1.running_mean", "1.running_var", "1.num_batches_tracked"}


def test_a_model_without_batch_norm_leaves_the_loader_unread():
    loader = failing()
    update_bn(loader, nn.Linear(1, 1))
    assert next(loader).tolist() == [[4], [6]]


def test_a_layer_that_the_model_keeps_frozen_stays_as_it_is():
    class Frozen(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    model = nn.Sequential(Frozen(1, eps=1e-12), nn.BatchNorm1d(1))
    model[0].running_mean.fill_(1)
    model[0].running_var.fill_(4)
    update_bn([column(5, 9)], model)
    assert [statistics(layer) for layer in model] == [(1, 4), (3, 2)]
