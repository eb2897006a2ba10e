"""The passes of a network like `kc.zoo.resnet` in eager PyTorch, with bfloat16 and channels last."""

import json
from pathlib import Path

import torch
from torch import nn

from benchmarks.common import race


def normalised(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride, bottleneck):
        super().__init__()
        inner = outputs // 4 if bottleneck else outputs
        path = [normalised(inputs, inner, 1 if bottleneck else 3, stride), nn.ReLU(), normalised(inner, inner, 3)]
        self.path = nn.Sequential(*path, *([nn.ReLU(), normalised(inner, outputs, 1)] if bottleneck else []))
        self.skip = normalised(inputs, outputs, 1, stride) if stride > 1 or inputs != outputs else nn.Identity()

    def forward(self, x):
        return torch.relu(self.path(x) + self.skip(x))


def resnet(version, width):
    depths, first = {20: ((3, 3, 3), 16), 50: ((3, 4, 6, 3), 64)}[version]
    inputs = first = round(first * width)
    stack = [normalised(3, first, 3), nn.ReLU()]
    for stage, depth in enumerate(depths):
        outputs = first * 2**stage * (4 if version == 50 else 1)
        for block in range(depth):
            stack.append(Residual(inputs, outputs, 2 if block == 0 and (stage or version == 50) else 1, version == 50))
            inputs = outputs
    return nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10), nn.Softmax(1))


def time_passes(folder, size, on_gpu):
    if on_gpu and not torch.cuda.is_available():
        print("This PyTorch cannot use the GPU, so it is left out.")
        return
    (version, width, side, batch, *_), device = size, "cuda" if on_gpu else "cpu"
    torch.backends.cudnn.benchmark = True
    model = resnet(version, width).to(device, memory_format=torch.channels_last)
    x = torch.rand(batch, 3, side, side, device=device).to(memory_format=torch.channels_last).requires_grad_()

    def ten(kind):
        model.train(kind == "training").requires_grad_(kind == "training")
        for _ in range(10):
            with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(kind != "forward"):
                total = model(x if kind == "gradient" else x.detach())[:, 0].sum()
            if kind != "forward":
                total = torch.autograd.grad(total, [x] if kind == "gradient" else list(model.parameters()))[0].sum()
        total.item()

    seconds = race({kind: lambda kind=kind: ten(kind) for kind in ("forward", "gradient", "training")}, 3)
    found = {kind: took / 10 for kind, took in seconds.items()}
    found["weights"] = sum(one.numel() for one in model.parameters())
    Path(folder, "torch.json").write_text(json.dumps(found))
