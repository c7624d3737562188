"""A convolutional classifier, trained from scratch with SGD on drawn textures that are shifted and noisy."""

import common

# isort: split
import torch
from torch import nn

STEPS, BATCH, VALIDATION_BATCH = 240, 24, 256
CLASSES, SIDE, NOISE = 40, 16, 2.0
_coarse = torch.randn(CLASSES, 3, 8, 8, generator=torch.Generator().manual_seed(0))
# Each image is one of the patches of its class's texture.
PATCHES = (
    nn.functional.interpolate(_coarse, size=2 * SIDE, mode="bicubic").unfold(2, SIDE, 1).unfold(3, SIDE, 1)
)


def build(lr: float) -> tuple[nn.Module, torch.optim.Optimizer]:
    def layer(inputs: int, outputs: int, stride: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    layers = layer(3, 64, 1), layer(64, 64, 2), layer(64, 128, 1), layer(128, 128, 1), layer(128, 128, 2)
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, CLASSES))
    return net, torch.optim.SGD(net.parameters(), lr=lr, momentum=0.9, weight_decay=5e-4)


def loss_of(model: nn.Module, order: torch.Generator, training: bool) -> torch.Tensor:
    count = BATCH if training else VALIDATION_BATCH
    labels = torch.randint(CLASSES, (count,), generator=order)
    down, across = torch.randint(SIDE + 1, (2, count), generator=order)
    images = PATCHES[labels, :, down, across] + NOISE * torch.randn(count, 3, SIDE, SIDE, generator=order)
    return nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)


if __name__ == "__main__":
    options = common.parse_options(STEPS)
    torch.manual_seed(options.seed)
    common.train(*build(options.lr), options, loss_of)
