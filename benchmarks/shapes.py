"""The parameter shapes of the models that steps are timed on."""

Shape = tuple[int, ...]


def _gpt2(width: int, layers: int) -> list[Shape]:
    norm: list[Shape] = [(width,), (width,)]
    layer = list(norm * 2)
    for inputs, outputs in ((1, 3), (1, 1), (1, 4), (4, 1)):
        layer += [(inputs * width, outputs * width), (outputs * width,)]
    return [(50257, width), (1024, width), *layer * layers, *norm]


def _resnet50() -> list[Shape]:
    def convolution(outputs: int, inputs: int, side: int) -> list[Shape]:
        return [(outputs, inputs, side, side), (outputs,), (outputs,)]

    shapes, inputs = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += convolution(4 * width, inputs, 1)
        for _ in range(blocks):
            shapes += (
                convolution(width, inputs, 1)
                + convolution(width, width, 3)
                + convolution(4 * width, width, 1)
            )
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


SHAPES: dict[str, list[Shape]] = {
    "lora": [(8, 1024), (1024, 8)] * 224,
    "resnet50": _resnet50(),
    "gpt2": _gpt2(768, 12),
    "gpt2-large": _gpt2(1280, 36),
}
