"""The picture from the SWA paper, on digits: three snapshots on the rim of a basin, and their average inside.

Run it with `python -m examples.plane_demo`. It writes the checkpoints and the pictures into out/.
"""

import argparse
import copy
from pathlib import Path

import torch
from torch import Tensor, nn

import thalweg
from examples import my_eval

BATCH = 16
CYCLES = 8
EPOCHS_PER_CYCLE = 4


def train(seed: int = 0) -> tuple[nn.Module, list[dict[str, Tensor]], dict[str, Tensor]]:
    """The model, its weights at the ends of the last three sawtooth cycles, and their average."""
    torch.manual_seed(seed)
    shuffle = torch.Generator().manual_seed(seed)
    model = my_eval.build_model()
    cycle = EPOCHS_PER_CYCLE * len(list(my_eval.TRAIN.batches(BATCH)))
    optimizer = thalweg.optim.SGD(model.parameters(), lr=0.3, momentum=0.9, weight_decay=1e-3)
    schedule = thalweg.SawtoothLR(optimizer, high=0.3, low=0.1, cycle=cycle)
    swa = thalweg.SWA(model, optimizer, start=(CYCLES - 3) * cycle, at=schedule)

    snapshots = []
    for _ in range(CYCLES):
        for _ in range(EPOCHS_PER_CYCLE):
            for inputs, labels in my_eval.TRAIN.batches(BATCH, shuffle):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                schedule.step()
        snapshots.append(copy.deepcopy(model.state_dict()))
    with swa.applied():
        thalweg.update_bn(my_eval.bn_loader(), model)
        return model, snapshots[-3:], copy.deepcopy(model.state_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--grid", type=int, default=31)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    out = arguments.out
    out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # The network is too small to gain from more.

    model, snapshots, average = train(arguments.seed)
    for number, snapshot in enumerate(snapshots, start=1):
        torch.save(snapshot, out / f"snapshot-{number}.pt")
    torch.save(average, out / "average.pt")

    plane = thalweg.Plane(*snapshots, labels=["snapshot 1", "snapshot 2", "snapshot 3"])
    surface = plane.evaluate(
        model,
        my_eval.measure,
        grid=arguments.grid,
        bn_loader=my_eval.bn_loader(),
        points={"average": average},
    )
    for suffix in ("json", "html", "png"):
        surface.save(out / f"plane.{suffix}")

    print(f"{'':<12}{'training loss':>15}{'test error':>12}")
    for marker in surface.markers:
        loss, error = marker.values.values()
        print(f"{marker.label:<12}{loss:15.4f}{error:11.1f}%")
    *losses, loss = (marker.values["training loss"] for marker in surface.markers)
    print(f"The average has {loss / min(losses):.2f} times the best snapshot's training loss.")
    print(f"See {out / 'plane.png'}, or open {out / 'plane.html'} to hover and zoom.")


if __name__ == "__main__":
    main()
