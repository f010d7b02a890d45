"""Parts for small models that are written in a line."""

from torch import nn


class Block(nn.Module):
    """`function` takes the input and then the modules."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def norm(c):
    layer = nn.BatchNorm2d(c)
    for tensor in (layer.weight.data, layer.bias.data, layer.running_mean, layer.running_var):
        tensor.uniform_(0.5, 1.5)
    return layer
