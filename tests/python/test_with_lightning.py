"""`thalweg.integrations.lightning`, on real Trainers."""

import copy

import pytest
import torch
from torch import nn

import thalweg
from forms import assert_identical
from thalweg import optim
from thalweg.checkpoints import average_checkpoints

lightning = pytest.importorskip("lightning")
from thalweg.integrations.lightning import Averaging, FusedClipping  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
ROWS = torch.randn(24, 64, generator=torch.Generator().manual_seed(1))
BATCHES = torch.utils.data.DataLoader(ROWS, batch_size=4)
ModelCheckpoint = lightning.pytorch.callbacks.ModelCheckpoint


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Module(lightning.LightningModule):
    def __init__(self, width=64, way="ours"):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(64, width, bias=False), nn.BatchNorm1d(width), nn.Linear(width, 1)
        )

    def forward(self, batch):
        return (self.layers(batch).float().squeeze(1) - batch[:, :4].sum(1)).square().mean()

    def training_step(self, batch):
        return self(batch)

    def validation_step(self, batch):
        self.log("loss", self(batch))

    test_step = validation_step

    def configure_optimizers(self):
        if self.hparams.way == "stock":
            return torch.optim.AdamW(self.parameters(), 0.01)
        optimizer = optim.AdamW(self.parameters(), 0.01, state_bits=8 if self.hparams.way == "8-bit" else 32)
        if self.hparams.way == "in backward":
            thalweg.step_in_backward(self, optimizer)
        return optimizer


def fit(module, *callbacks, resume=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = {"accelerator": "cpu", "max_epochs": 2, "enable_checkpointing": saves} | quiet | options
    trainer = lightning.Trainer(callbacks=list(callbacks), **options)
    trainer.fit(module, BATCHES, BATCHES, ckpt_path=resume)
    return trainer


@pytest.mark.parametrize("weights_only", [False, True])
def test_what_is_validated_is_what_is_saved_and_kept(weights_only):
    saver = ModelCheckpoint(".", "{epoch}", monitor="loss", save_weights_only=weights_only)
    trainer = fit(module := Module(), averaging := Averaging(decay=0.9, warmup=False), saver)
    loaded = Module.load_from_checkpoint("epoch=1.ckpt").eval()
    assert saver.best_model_score.item() == pytest.approx(loaded(ROWS).item())
    assert_identical(loaded.state_dict(), module.state_dict())
    assert_identical(
        module.layers[1].running_mean, averaging.average.state_dict()["weights"]["layers.1.running_mean"]
    )
    assert trainer.test(module, BATCHES, verbose=False)[0]["loss"] == pytest.approx(loaded(ROWS).item())
    fit(live := Module())
    assert not torch.equal(live.layers[0].weight, module.layers[0].weight)


@pytest.mark.parametrize("way", ["8-bit", "stock"])
@pytest.mark.parametrize("file", ["epoch=0.ckpt", "after.ckpt"])
def test_a_run_resumes_exactly(way, file):
    def run(*callbacks, **options):
        settings = {"precision": "bf16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
        return fit(Module(way=way), Averaging(thalweg.SWA), *callbacks, **settings | options)

    def outcome(trainer):
        return (
            trainer.model.state_dict(),
            trainer.optimizers[0].state_dict(),
            trainer.callbacks[0].state_dict(),
        )

    run(ModelCheckpoint(".", "{epoch}"), max_epochs=1).save_checkpoint("after.ckpt")
    assert_identical(outcome(run(resume=file)), outcome(run()))


def test_a_second_fit_starts_a_new_average_from_what_the_module_holds():
    fit(module := Module(), averaging := Averaging(), max_epochs=1)
    fit(live := copy.deepcopy(module), max_epochs=1)
    fit(module, averaging, max_epochs=1)
    assert averaging.average.samples == 6
    assert_identical(averaging.state_dict()["live"]["layers.2.weight"], live.layers[2].weight.detach())


@pytest.mark.parametrize("successor", [optim.SGD, torch.optim.SGD])
def test_an_optimizer_that_is_replaced_in_mid_run_clips_and_is_followed(successor):
    class Falling(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return 100 * self.weight

        def configure_optimizers(self):
            return optim.SGD(self.parameters(), lr=1)

        def on_train_epoch_end(self):
            self.trainer.optimizers = [successor(self.parameters(), lr=1)]

    fit(Falling(), averaging := Averaging(), gradient_clip_val=0.1)
    assert averaging.average.samples == 12
    assert averaging.state_dict()["live"]["weight"] == pytest.approx(-1.2)


def test_the_callback_serves_the_other_name_of_the_package():
    other = pytest.importorskip("pytorch_lightning")

    class Small(other.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return optim.SGD(self.parameters())

    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "max_epochs": 1}
    trainer = other.Trainer(callbacks=[averaging := Averaging()], gradient_clip_val=0.1, **options)
    trainer.fit(Small(), BATCHES)
    assert (averaging.average.samples, trainer.optimizers[0].defaults["max_grad_norm"]) == (6, 0.1)


@pytest.mark.parametrize("buffers", [False, True])
def test_a_buffer_that_validation_sets_is_kept(buffers):
    class Calibrating(Module):
        def on_validation_epoch_end(self):
            self.threshold += 1

    (module := Calibrating()).register_buffer("threshold", torch.zeros(()))
    fit(
        module,
        Averaging(buffers=buffers, warmup=False),
        ModelCheckpoint(".", "{epoch}"),
        num_sanity_val_steps=0,
    )
    assert module.threshold == torch.load("epoch=1.ckpt")["state_dict"]["threshold"] == 2


def test_pruning_is_made_permanent_on_the_average():
    pruning = lightning.pytorch.callbacks.ModelPruning(
        "l1_unstructured", amount=0.5, parameter_names=["weight"]
    )
    fit(module := Module(), pruning, Averaging(), max_epochs=1)
    assert (module.layers[0].weight == 0).float().mean() > 0.4


def test_a_finder_in_mid_run_leaves_no_trace():
    class Finder(lightning.pytorch.callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            before = copy.deepcopy(module.state_dict()), copy.deepcopy(averaging.average.state_dict())
            self.lr_find(trainer, module)
            assert_identical((module.state_dict(), averaging.average.state_dict()), before)

    fit(Module(), Finder(num_training_steps=4, update_attr=False), averaging := Averaging())
    assert averaging.average.samples > 6


def test_every_optimizers_steps_are_sampled():
    class InTurns(Module):
        def training_step(self, batch):
            self.manual_backward(self(batch))
            self.optimizers()[self.current_epoch].step()

        def configure_optimizers(self):
            return [optim.SGD(self.layers[i].parameters()) for i in (2, 0)]

    (module := InTurns()).automatic_optimization = False
    fit(module, averaging := Averaging())
    assert averaging.average.samples == 12
    assert not torch.equal(module.layers[0].weight, Module().layers[0].weight)


def test_clipping_is_done_in_our_step_and_logged(monkeypatch):
    fit(stock := Module(way="stock"), gradient_clip_val=0.1)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", None)
    trainer = fit(module := Module(), FusedClipping(), gradient_clip_val=0.1)
    torch.testing.assert_close(module.state_dict(), stock.state_dict(), atol=1e-4, rtol=0)
    assert trainer.callback_metrics["grad_norm"] == trainer.optimizers[0].grad_norm.float() > 0.1
    assert trainer.gradient_clip_val == 0.1
    trainer = fit(Module(), FusedClipping(), gradient_clip_val=0.1, gradient_clip_algorithm="value")
    assert trainer.optimizers[0].param_groups[0]["max_grad_norm"] is None


def test_stepping_in_backward_matches_or_is_refused():
    fit(one := Module(), Averaging())
    fit(other := Module(way="in backward"), Averaging())
    assert_identical(one.state_dict(), other.state_dict())
    with pytest.raises(
        RuntimeError, match=r"leave out gradient_clip_val; or with .*accumulate_grad_batches=1"
    ):
        fit(Module(way="in backward"), Averaging(), gradient_clip_val=1, accumulate_grad_batches=2)


def test_an_error_in_validation_leaves_the_average():
    class Failing(Module):
        def validation_step(self, batch):
            if self.global_step:
                self.validated = copy.deepcopy(self.state_dict())
                raise KeyError

    with pytest.raises(KeyError):
        fit(module := Failing(), averaging := Averaging())
    assert_identical(module.state_dict(), module.validated)
    module.load_state_dict(Module().state_dict())
    lightning.Trainer(accelerator="cpu", logger=False, callbacks=[averaging]).validate(module, BATCHES)
    assert_identical(module.state_dict(), Module().state_dict())


def test_a_checkpoint_with_no_average_is_refused_unless_asked_for():
    fit(module := Module(), max_epochs=1).save_checkpoint("plain.ckpt")
    with pytest.raises(ValueError, match="holds no average to resume"):
        fit(Module(), Averaging(), resume="plain.ckpt")
    fit(Module(), averaging := Averaging(start_on_resume=True), resume="plain.ckpt")
    assert averaging.average.samples == 6

    weights = {name: param.detach() for name, param in module.named_parameters()}
    options = {"thalweg_format": 1, "decay": 0.9, "start": 0, "every": 1, "schedule_position": -1}
    old = {"average": options | {"counts": torch.full((2,), 6, dtype=torch.float64), "weights": weights}}
    torch.save(torch.load("plain.ckpt") | {"callbacks": {"KeepAverage": old}}, "old.ckpt")
    fit(Module(), averaging := Averaging(), resume="old.ckpt")
    assert (averaging.average.samples, averaging.average.decay) == (12, 0.9)


def test_checkpoint_files_average_into_one_that_lightning_loads_and_trains_on():
    fit(Module(width=9), Averaging(), ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    files = ["epoch=0.ckpt", "epoch=1.ckpt"]
    average_checkpoints(files, "soup.ckpt")
    one, other, soup = (Module.load_from_checkpoint(file).layers[0].weight for file in [*files, "soup.ckpt"])
    torch.testing.assert_close(soup, (one + other) / 2)

    class Starts(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            self.weight = module.layers[0].weight.detach().clone()

    fit(Module(width=9), Averaging(), starts := Starts(), resume="soup.ckpt", max_epochs=3)
    one, other = (torch.load(file)["callbacks"]["Averaging"]["live"]["layers.0.weight"] for file in files)
    torch.testing.assert_close(starts.weight, (one + other) / 2)
