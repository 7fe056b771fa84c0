"""Draws what the `paths` example wrote: python draw_paths.py paths.csv paths.png"""

import argparse
import math

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv")
    parser.add_argument("picture")
    args = parser.parse_args()

    table = np.genfromtxt(args.csv, delimiter=",", names=True, dtype="U20,U20,f8,f8,f8")
    functions = list(dict.fromkeys(table["function"]))
    rules = [name for name in dict.fromkeys(table["series"]) if name not in ("grid", "minimum")]
    colours = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])[: len(rules)]

    figure = Figure(figsize=(13, 3.9), layout="constrained")
    for column, function in enumerate(functions):
        axes = figure.add_subplot(1, len(functions), column + 1, title=function, aspect="equal")
        rows = table[table["function"] == function]
        grid = rows[rows["series"] == "grid"]
        grid = grid.reshape(math.isqrt(grid.size), -1)
        axes.contour(
            grid["x"],
            grid["y"],
            np.log(grid["value"] + 0.05),
            14,
            colors="0.82",
            linewidths=0.6,
            linestyles="solid",
        )
        for rule, colour in zip(rules, colours, strict=True):
            path = rows[rows["series"] == rule]
            axes.plot(path["x"], path["y"], color=colour, linewidth=1.2, label=rule if column == 0 else None)
        axes.set(xlim=grid["x"][0, [0, -1]], ylim=grid["y"][[0, -1], 0])
        minimum = rows[rows["series"] == "minimum"]
        axes.plot(path["x"][0], path["y"][0], "ko", minimum["x"], minimum["y"], "k*", markersize=8)
    figure.legend(loc="outside lower center", ncols=math.ceil(len(rules) / 2), frameon=False)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
