"""Logits from timm's weights, by PyTorch: `python resnet18_in_pytorch.py ARRAYS.npz LOGITS.npy`."""

import sys

import numpy as np
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


model = nn.Sequential()
model.conv1, model.bn1, model.relu = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU()
model.pool = nn.MaxPool2d(3, 2, 1)
for stage, width in enumerate((64, 128, 256, 512), 1):
    model.add_module(f"layer{stage}", nn.Sequential(Block(max(width // 2, 64), width), Block(width, width)))
model.mean, model.flatten, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)

arrays = {name: torch.tensor(array) for name, array in np.load(sys.argv[1]).items()}
images = (arrays.pop("images") / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
model.load_state_dict(arrays)
np.save(sys.argv[2], model.eval()(images.movedim(-1, 1)).detach().numpy())
