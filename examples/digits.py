"""Trains a small network on scikit-learn's handwritten digits, and compares three ways to run it.

The quantized figures come from the simulator, on the 450 images that training never sees.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import nxp_backend


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(256, 10)),
    )


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int, rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    parts = train_test_split(digits.images[:, None].astype("float32") / 16, digits.target, random_state=0)
    images, test_images, labels, test_labels = map(torch.from_numpy, parts)

    def show(name: str, logits: torch.Tensor) -> None:
        print(f"{name:20} {(logits.argmax(1) == test_labels).float().mean():.1%}")

    def simulate(compiled: nxp_backend.CompiledModel) -> torch.Tensor:
        return torch.cat([compiled.run(image)[0] for image in test_images.split(1)])

    model = network()
    train(model, images, labels, epochs=12, rate=0.01)
    show("float", model.eval()(test_images))
    show("post-training", simulate(nxp_backend.compile(model, images[:64].split(1))))

    exported = torch.export.export(model.train(), (images[:64],)).module()
    prepared = prepare_qat_pt2e(exported, nxp_backend.NxpQuantizer())
    train(prepared, images, labels, epochs=3, rate=0.001)
    quantized = convert_pt2e(move_exported_model_to_eval(prepared))
    show("quantization-aware", simulate(nxp_backend.compile(torch.export.export(quantized, (images[:1],)), images[:1])))


if __name__ == "__main__":
    main()
