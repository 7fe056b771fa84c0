"""SWA on Fashion-MNIST under a constant rate and under a sawtooth, beside a rate that decays to zero."""

import copy

import torch
from rich.progress import track
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

import thalweg
from examples import fashion
from examples.digits import Examples

SHARED_EPOCHS = 6
ENDINGS = (
    "Linear from 0.2 to 0",
    "Then constant 0.03, 40 samples",
    "Then 8 sawtooth cycles from 0.06 to 0.0006",
)


def run(seed: int, train: Examples, test: Examples) -> list[list[float]]:
    """For each ending: the accuracy of the last weights, and of their average if there is one."""
    torch.manual_seed(seed)
    epoch = fashion.steps_in_an_epoch(train)
    done, left = SHARED_EPOCHS * epoch, (fashion.EPOCHS - SHARED_EPOCHS) * epoch
    model, shuffle = fashion.network(), torch.Generator().manual_seed(seed)
    optimizer = thalweg.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, weight_decay=5e-4)
    schedule: LRScheduler = LambdaLR(optimizer, lambda step: 1 - step / (done + left))
    fashion.train_epochs(model, optimizer, schedule, train, shuffle, SHARED_EPOCHS)
    start, start_optimizer, order = model, optimizer, shuffle.get_state()

    results = []
    for ending in ENDINGS:
        model, optimizer = copy.deepcopy((start, start_optimizer))
        swa = None
        if "Linear" in ending:
            schedule = LambdaLR(optimizer, lambda step: (left - step) / (done + left))
        elif "constant" in ending:
            schedule = LambdaLR(optimizer, lambda _: 0.03 / 0.2)
            swa = thalweg.SWA(model, optimizer, start=left % 40, every=left // 40)
        else:
            cycle = -(-left // 8)
            late = 8 * cycle - left  # It starts this far into a cycle, so as to end on a low point.
            schedule = sawtooth = thalweg.SawtoothLR(optimizer, 0.06, 0.0006, cycle, last_epoch=late - 1)
            swa = thalweg.SWA(model, optimizer, at=sawtooth)
        shuffle.set_state(order)
        fashion.train_epochs(model, optimizer, schedule, train, shuffle, fashion.EPOCHS - SHARED_EPOCHS)
        results.append([test.score(model)[1]])
        if swa is not None:
            with swa.applied():
                thalweg.update_bn(train.batches(fashion.BATCH), model)
                results[-1].append(test.score(model)[1])
    return results


def main() -> None:
    arguments = fashion.parse_arguments(__doc__)
    train, test = fashion.load(arguments.data)
    seeds = [run(seed, train, test) for seed in track(range(arguments.seeds), "Seeds")]
    print("| Schedule | Last weights, % | Average, % |\n|---|---|---|")
    for ending, runs in zip(ENDINGS, zip(*seeds, strict=True), strict=True):
        print(f"| {ending} | {' | '.join(map(fashion.percent, zip(*runs, strict=True)))} |")


if __name__ == "__main__":
    main()
