"""Four whole products: trained weights, inputs as firmware has them, and a score on real data.

Each function takes the data folder that docs/benchmarks.md describes, and gives a model in its initial state.
`voice` takes its weights from the `silero-vad` package: install it with --no-deps.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Run = Callable[[Tensor], Any]


@dataclass
class Product:
    """`score` takes any callable from one sample to its outputs, and gives 0 to 1."""

    model: nn.Module
    calibration: list[Any]
    score: Callable[[Run], float]


@torch.no_grad()
def outputs(run: Run, samples: list[Tensor]) -> Tensor:
    return torch.cat([tree_leaves(run(x))[0] for x in samples])


def accuracy(samples: list[Tensor], labels: Tensor) -> Callable[[Run], float]:
    return lambda run: float((outputs(run, samples).argmax(1) == labels).float().mean())


def with_weights(model: nn.Module, path: Path) -> nn.Module:
    model.load_state_dict({key: torch.from_numpy(value) for key, value in np.load(path).items()})
    return model.eval()


def conv(cin: int, cout: int, k: int = 1, stride: int = 1, groups: int = 1, relu: bool = True) -> list[nn.Module]:
    return [
        nn.Conv2d(cin, cout, k, stride, k // 2, groups=groups, bias=False),
        nn.BatchNorm2d(cout),
        *[nn.ReLU()][:relu],
    ]


class Standardized(nn.Module):
    """Takes measurements in their own units, which differ by a factor of 100,000."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", rows.mean(0))
        self.register_buffer("deviation", rows.std(0))
        self.net = nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, x: Tensor) -> Tensor:
        return self.net((x - self.mean) / self.deviation)


def measurements(data: Path) -> Product:
    from sklearn.datasets import load_breast_cancer

    torch.manual_seed(0)
    rows, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
    rows, model = rows.float(), Standardized(rows[::2].float())
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(model(rows[::2]), labels[::2]).backward()
        optimizer.step()
    return Product(model.eval(), list(rows[::4, None]), accuracy(list(rows[1::2, None]), labels[1::2]))


def recordings(data: Path, part: str, seed: int) -> tuple[Tensor, Tensor]:
    """One second of 8 kHz PCM for each spoken digit, from full level down to -30 dB, over faint noise."""
    stored, rng = np.load(data / "digits.npz"), np.random.default_rng(seed)
    sound = stored[part].astype(np.float32)
    sound *= 20000 * 10 ** rng.uniform(-1.5, 0, (len(sound), 1)) / np.abs(sound).max(1, keepdims=True)
    return torch.from_numpy((sound + rng.normal(0, 8, sound.shape)).astype(np.int16)), torch.from_numpy(
        stored[f"{part}_labels"]
    )


class KeywordSpotter(nn.Module):
    """From int16 PCM, through a log-mel spectrogram, to a depthwise-separable network."""

    def __init__(self) -> None:
        super().__init__()
        edges = 700 * ((1 + 4000 / 700) ** torch.linspace(0.02, 1, 34)[:, None] - 1)
        hertz, (low, peak, high) = torch.linspace(0, 4000, 129), (edges[:-2], edges[1:-1], edges[2:])
        self.register_buffer("mel", torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).relu())
        self.register_buffer("window", torch.hann_window(256))
        blocks = [layer for stride in (2, 1, 2) for layer in conv(48, 48, 3, stride, 48) + conv(48, 48)]
        self.net = nn.Sequential(*conv(1, 48, 5, 2), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10))

    def forward(self, pcm: Tensor) -> Tensor:
        spectrum = torch.stft(pcm / 32768, 256, 128, window=self.window, center=False, return_complex=True)
        return self.net(torch.log(self.mel @ spectrum.abs().square() + 1e-6)[:, None])


def keywords(data: Path) -> Product:
    (calibration, _), (test, labels) = recordings(data, "calibration", 0), recordings(data, "test", 1)
    return Product(
        with_weights(KeywordSpotter(), data / "keywords.npz"),
        list(calibration[:, None]),
        accuracy(list(test[:, None]), labels),
    )


class VoiceDetector(nn.Module):
    """The layers of Silero's 16 kHz model: 576 samples in, the chance of speech out, and LSTM state between calls."""

    def __init__(self) -> None:
        from safetensors.torch import load_file

        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, 128, bias=False)
        self.conv1, self.conv2 = nn.Conv1d(129, 128, 3, 1, 1), nn.Conv1d(128, 64, 3, 2, 1)
        self.conv3, self.conv4 = nn.Conv1d(64, 64, 3, 2, 1), nn.Conv1d(64, 128, 3, 1, 1)
        self.lstm_cell, self.final_conv = nn.LSTMCell(128, 128), nn.Conv1d(128, 1, 1)
        self.load_state_dict(load_file(Path(find_spec("silero_vad").origin).parent / "data/silero_vad_16k.safetensors"))
        self.register_buffer("hidden", torch.zeros(1, 128))
        self.register_buffer("cell", torch.zeros(1, 128))

    def forward(self, frame: Tensor) -> Tensor:
        real, imaginary = self.stft_conv(F.pad(frame, (0, 64), "reflect")[:, None]).chunk(2, 1)
        x = (real**2 + imaginary**2).sqrt()
        for layer in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = layer(x).relu()
        hidden, cell = self.lstm_cell(x[..., 0], (self.hidden, self.cell))
        self.hidden.copy_(hidden)
        self.cell.copy_(cell)
        return self.final_conv(hidden.relu()[..., None]).sigmoid()[:, 0]


def voice(data: Path) -> Product:
    """The score is agreement with the float model: the mean of that on its speech frames and on the others."""
    from scipy.signal import resample_poly

    def frames(pcm: Tensor) -> list[Tensor]:
        sound = torch.from_numpy(resample_poly(pcm.flatten().numpy() / 32768, 2, 1)).float()
        return list(sound.unfold(0, 576, 512)[:, None].contiguous())

    calibration, test = frames(recordings(data, "calibration", 2)[0][::3]), frames(recordings(data, "test", 3)[0][::5])
    speech = outputs(VoiceDetector().eval(), test) > 0.5

    def score(run: Run) -> float:
        same = ((outputs(run, test) > 0.5) == speech).float()
        return float(same[speech].mean() + same[~speech].mean()) / 2

    return Product(VoiceDetector().eval(), calibration, score)


class Shuffle(nn.Module):
    def __init__(self, cin: int, cout: int) -> None:
        super().__init__()
        half, stride = cout // 2, 1 if cin == cout else 2
        self.main = nn.Sequential(
            *conv(half if stride == 1 else cin, half), *conv(half, half, 3, stride, half, False), *conv(half, half)
        )
        self.side = nn.Sequential(*conv(cin, cin, 3, 2, cin, False), *conv(cin, cin)) if stride == 2 else None

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.side(x), self.main(x)] if self.side else [x[:, ::2], self.main(x[:, 1::2])], 1)


class Detector(nn.Module):
    """FastestDet's layers, from uint8 camera bytes to 484 rows: a box in pixels, then 80 class scores."""

    def __init__(self) -> None:
        super().__init__()

        def smooth(times: int) -> list[nn.Module]:
            return [layer for _ in range(times) for layer in conv(96, 96, 5, groups=96)]

        self.stem = nn.Sequential(*conv(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1))
        self.stages = nn.ModuleList(
            nn.Sequential(Shuffle(c // 2, c), *(Shuffle(c, c) for _ in range(n)))
            for c, n in ((48, 3), (96, 7), (192, 3))
        )
        self.narrow, self.scales = (
            nn.Sequential(*conv(336, 96)),
            nn.ModuleList(nn.Sequential(*smooth(n)) for n in (1, 2, 3)),
        )
        self.merge, self.neck = nn.Sequential(*conv(288, 96, relu=False)), nn.Sequential(*conv(96, 96))
        self.heads = nn.ModuleList(nn.Sequential(*smooth(1), *conv(96, n, relu=False)) for n in (1, 4, 80))
        self.register_buffer(
            "grid", torch.cartesian_prod(torch.arange(22.0), torch.arange(22.0)).flip(1), persistent=False
        )

    def forward(self, frame: Tensor) -> Tensor:
        fine = self.stages[0](self.stem(frame.permute(0, 3, 1, 2).flip(1) / 255))
        middle = self.stages[1](fine)
        x = self.narrow(
            torch.cat([F.avg_pool2d(fine, 3, 2, 1), middle, F.interpolate(self.stages[2](middle), scale_factor=2)], 1)
        )
        x = self.neck((x + self.merge(torch.cat([scale(x) for scale in self.scales], 1))).relu())
        present, box, classes = (head(x).flatten(2).transpose(1, 2) for head in self.heads)
        centre, size = (box[..., :2].tanh() + self.grid) * 16, box[..., 2:].sigmoid() * 352
        return torch.cat([centre - size / 2, centre + size / 2, present.sigmoid() * classes.softmax(-1)], -1)


def mean_average_precision(results: Tensor, truths: list[Tensor]) -> float:
    """At an overlap of 0.5. A truth's rows are a class and a box."""
    from torchvision.ops import batched_nms, box_iou

    found = []
    for rows, truth in zip(results, truths):
        scores, classes = rows[:, 4:].max(1)
        free = torch.ones(len(truth), dtype=torch.bool)
        for i in batched_nms(rows[:, :4], scores, classes, 0.45).tolist():
            if scores[i] > 0.01:
                overlap = box_iou(rows[i, None, :4], truth[:, 1:])[0] * (free & (truth[:, 0] == classes[i]))
                if hit := bool((overlap > 0.5).any()):
                    free[overlap.argmax()] = False
                found.append((float(scores[i]), int(classes[i]), hit))
    found.sort(key=lambda each: -each[0])
    areas = []
    for kind, count in zip(*torch.cat(truths)[:, 0].unique(return_counts=True)):
        hits = np.array([hit for _, each, hit in found if each == kind], float)
        precision = np.maximum.accumulate((hits.cumsum() / np.arange(1, len(hits) + 1))[::-1])[::-1]
        areas.append((precision * hits).sum() / int(count))
    return float(np.mean(areas))


def detector(data: Path) -> Product:
    def frames(names: list[str]) -> list[Tensor]:
        return [torch.from_numpy(np.array(Image.open(data / "coco" / name)))[None] for name in names]

    index = json.loads((data / "coco/index.json").read_text())
    test, truths = frames(list(index["test"])), [torch.tensor(rows).view(-1, 5) for rows in index["test"].values()]
    model = with_weights(Detector(), data / "detector.npz")
    return Product(model, frames(index["calibration"]), lambda run: mean_average_precision(outputs(run, test), truths))


def classifier(name: str, data: Path) -> Product:
    """A timm model on labelled ImageNet photographs: every eighth calibrates, and the others give top-1 accuracy."""
    import timm

    files, model = sorted((data / "imagenet").glob("*.jpg")), timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    images = [transform(Image.open(path).convert("RGB"))[None].to(memory_format=torch.channels_last) for path in files]
    test = [index for index in range(len(files)) if index % 8]
    labels = torch.tensor([int(files[index].stem) for index in test])
    return Product(model, images[::8], accuracy([images[index] for index in test], labels))


PRODUCTS = {"measurements": measurements, "keywords": keywords, "voice": voice, "detector": detector}
