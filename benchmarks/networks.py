"""ResNet-50 and MobileNetV2 as PyTorch modules with random weights, for the whole-model benchmarks."""

from __future__ import annotations

import torch
from torch import nn


def _unit(
    c: int, k: int, side: int, stride: int = 1, groups: int = 1, activation: type | None = None
) -> nn.Sequential:
    layers = [nn.Conv2d(c, k, side, stride, side // 2, groups=groups, bias=False), nn.BatchNorm2d(k)]
    return nn.Sequential(*layers, *([activation(inplace=True)] if activation else []))


class _Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut, self.activation = body, shortcut, activation

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.body(x)
        y += self.shortcut(x)
        return self.activation(y)


def _classifier(layers: list[nn.Module], features: int) -> nn.Module:
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000))
    # Statistics of real batches keep activations near 1; denormals would slow every contender.
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = None
    with torch.no_grad():
        model(torch.randn(4, 3, 96, 96))
    return model.eval()


def resnet50() -> nn.Module:
    layers, c = [_unit(3, 64, 7, 2, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        inner, k = 64 << stage, 256 << stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            spatial = _unit(inner, inner, 3, stride, activation=nn.ReLU)
            body = nn.Sequential(_unit(c, inner, 1, activation=nn.ReLU), spatial, _unit(inner, k, 1))
            layers.append(
                _Residual(body, nn.Identity() if block else _unit(c, k, 1, stride), nn.ReLU(inplace=True))
            )
            c = k
    return _classifier(layers, c)


def mobilenetv2() -> nn.Module:
    layers: list[nn.Module] = [_unit(3, 32, 3, 2, activation=nn.ReLU6)]
    c = 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for stage, (k, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            inner = 6 * c if stage else c
            expand = [_unit(c, inner, 1, activation=nn.ReLU6)] if stage else []
            depthwise = _unit(inner, inner, 3, 1 if block else stride, inner, nn.ReLU6)
            body = nn.Sequential(*expand, depthwise, _unit(inner, k, 1))
            layers.append(_Residual(body, nn.Identity(), nn.Identity()) if block else body)
            c = k
    return _classifier([*layers, _unit(c, 1280, 1, activation=nn.ReLU6)], 1280)
