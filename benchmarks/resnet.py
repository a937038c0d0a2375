"""Compiles timm/resnet18.a1_in1k under the integer policy, and measures it on crops of scikit-image's photographs."""

import tempfile
import time
from pathlib import Path

import safetensors.torch
import skimage.data
import torch
from huggingface_hub import hf_hub_download
from torch import nn

import icosa

CROPS = 400


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut[: 2 * (stride > 1)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1, self.fc = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.Linear(512, 1000)
        for number, width in enumerate((64, 128, 256, 512), 1):
            self.add_module(f"layer{number}", nn.Sequential(Block(max(64, width // 2), width), Block(width, width)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def crop(photograph: torch.Tensor) -> torch.Tensor:
    """A random square of at least two thirds of the shorter side."""
    shorter = min(photograph.shape[:2])
    size = int(torch.randint(2 * shorter // 3, shorter + 1, ()))
    top, left = (int(torch.randint(side - size + 1, ())) for side in photograph.shape[:2])
    pixels = photograph[top : top + size, left : left + size] / 255 - torch.tensor([0.485, 0.456, 0.406])
    scaled = (pixels / torch.tensor([0.229, 0.224, 0.225])).permute(2, 0, 1)[None]
    return nn.functional.interpolate(scaled, 224, mode="bilinear", antialias=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    model, data = ResNet18(), skimage.data
    model.load_state_dict(safetensors.torch.load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    photographs = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]
    x = torch.cat([crop(torch.tensor(photographs[number % 5])) for number in range(CROPS)])
    with tempfile.TemporaryDirectory() as folder:
        artifact, start = Path(folder, "resnet.icosa"), time.perf_counter()
        print(icosa.compile(model, artifact, x[:2], data={"x": x}, policy="integer"))
        print(f"compiled in {time.perf_counter() - start:.0f} s")
        session, start = icosa.load(artifact), time.perf_counter()
        session.run({"x": x[:20]})
        print(f"{(time.perf_counter() - start) / 20 * 1000:.0f} ms an image")
