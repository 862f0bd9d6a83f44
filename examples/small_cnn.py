"""A small residual CNN for 32x32 RGB images with values from 0 to 1. Its weights are random.

ethosc compile examples/small_cnn.py -o small_cnn.pte
"""

import torch
from torch import Tensor, nn


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    # The default would shrink the signal at each layer, until only the last bias was left.
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


class SmallCnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = convolution(3, 16, stride=2)
        self.block = convolution(16, 16)
        self.down = convolution(16, 32, stride=2)
        self.head = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        x = x + self.block(x)
        x = self.down(x)
        return self.head(x.mean(dim=(2, 3)))


# With some random weights, one class's score hardly varies, and ethosc warns of that.
torch.manual_seed(5)
ModelUnderTest = SmallCnn().eval()
ModelInputs = (torch.rand(1, 3, 32, 32),)
