"""Untrained versions of five image classifiers. Each child module corresponds to a layer of the Rock Pi tables."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

INPUT_SHAPE = (1, 3, 224, 224)
_CLASSES = 1000


class _Branches(nn.Module):
    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, image: Tensor) -> Tensor:
        return torch.cat([branch(image) for branch in self.branches], 1)


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _normed(inputs, width, 1), _normed(width, width, 3, stride), _normed(width, 4 * width, 1)[:-1]
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else _normed(inputs, 4 * width, 1, stride)[:-1]

    def forward(self, image: Tensor) -> Tensor:
        return torch.relu(self.body(image) + self.shortcut(image))


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)
    nn.init.kaiming_normal_(conv.weight)  # With the default weights, the output would hardly depend on the input.
    return nn.Sequential(conv, nn.ReLU())


def _normed(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    return _conv(inputs, outputs, size, stride, groups).insert(1, nn.BatchNorm2d(outputs))


def _pooled(*layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(*layers, nn.MaxPool2d(3, 2, ceil_mode=True))


def _head(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, _CLASSES))


def _alexnet() -> nn.Sequential:
    return nn.Sequential(
        nn.Sequential(_conv(3, 96, 11, 4), nn.MaxPool2d(3, 2)),
        _pooled(_conv(96, 256, 5, groups=2)),
        _conv(256, 384, 3),
        _conv(384, 384, 3, groups=2),
        nn.Sequential(_conv(384, 256, 3, groups=2), nn.AdaptiveMaxPool2d(6), nn.Flatten()),
        nn.Sequential(nn.Linear(256 * 36, 4096), nn.ReLU()),
        nn.Sequential(nn.Linear(4096, 4096), nn.ReLU()),
        nn.Linear(4096, _CLASSES),
    )


def _googlenet() -> nn.Sequential:
    def inception(inputs: int, ones: int, threes: tuple[int, int], fives: tuple[int, int], pooled: int) -> nn.Module:
        return _Branches(
            _conv(inputs, ones, 1),
            _conv(inputs, threes[0], 1) + _conv(*threes, 3),
            _conv(inputs, fives[0], 1) + _conv(*fives, 5),
            nn.Sequential(nn.MaxPool2d(3, 1, 1), _conv(inputs, pooled, 1)),
        )

    return nn.Sequential(
        _pooled(_conv(3, 64, 7, 2)),
        _pooled(_conv(64, 64, 1), _conv(64, 192, 3)),
        inception(192, 64, (96, 128), (16, 32), 32),
        _pooled(inception(256, 128, (128, 192), (32, 96), 64)),
        inception(480, 192, (96, 208), (16, 48), 64),
        inception(512, 160, (112, 224), (24, 64), 64),
        inception(512, 128, (128, 256), (24, 64), 64),
        inception(512, 112, (144, 288), (32, 64), 64),
        _pooled(inception(528, 256, (160, 320), (32, 128), 128)),
        inception(832, 256, (160, 320), (32, 128), 128),
        nn.Sequential(inception(832, 384, (192, 384), (48, 128), 128), _head(1024)),
    )


def _mobilenet() -> nn.Sequential:
    layers, inputs = [_normed(3, 32, 3, 2)], 32
    for outputs in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if outputs > max(inputs, 64) else 1
        layers.append(_normed(inputs, inputs, 3, stride, groups=inputs) + _normed(inputs, outputs, 1))
        inputs = outputs
    layers[-1].append(_head(inputs))
    return nn.Sequential(*layers)


def _resnet50() -> nn.Sequential:
    network, inputs = nn.Sequential(_pooled(_normed(3, 64, 7, 2))), 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for number in range(count):
            network.append(_Bottleneck(inputs, width, 2 if number == 0 and width > 64 else 1))
            inputs = 4 * width
    return network.append(_head(inputs))


def _squeezenet() -> nn.Sequential:
    network, inputs = nn.Sequential(_pooled(_conv(3, 96, 7, 2))), 96
    for number, width in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        fire = nn.Sequential(_conv(inputs, width, 1), _Branches(_conv(width, 4 * width, 1), _conv(width, 4 * width, 3)))
        network.append(_pooled(fire) if number in (2, 6) else fire)
        inputs = 8 * width
    return network.append(nn.Sequential(_conv(inputs, _CLASSES, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()))


NETWORKS: dict[str, Callable[[], nn.Sequential]] = {
    "alexnet": _alexnet,
    "googlenet": _googlenet,
    "mobilenet": _mobilenet,
    "resnet50": _resnet50,
    "squeezenet": _squeezenet,
}


def build(name: str) -> nn.Sequential:
    """Build the network, with the same weights every time."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return NETWORKS[name]().eval()
