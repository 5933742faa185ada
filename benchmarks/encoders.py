"""Two pretrained transformer encoders from Hugging Face, with real inputs. They need the `transformers` package."""

import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.signal import resample_poly
from torch import Tensor, nn

from .product_models import Product

_TOKENS = 48


class SentenceEmbedding(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        tokens, weights = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state, mask[..., None].float()
        return (tokens * weights).sum(1) / weights.sum(1)


class HiddenStates(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, features: Tensor) -> Tensor:
        return self.encoder(features).last_hidden_state


@torch.no_grad()
def _results(run: Any, samples: list[tuple[Tensor, ...]]) -> Tensor:
    return torch.stack([run(*sample)[0].flatten() for sample in samples])


def minilm(_: Path) -> Product:
    """On sentences of Python's own help. The score is the mean cosine with the float embeddings."""
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = SentenceEmbedding(AutoModel.from_pretrained(name)).eval(), AutoTokenizer.from_pretrained(name)
    text = " ".join(" ".join(topics.values()).split())
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][\w ,-]{20,200}\.", text)))[:264]
    tokens = tokenizer(sentences, padding="max_length", max_length=_TOKENS, truncation=True, return_tensors="pt")
    samples = list(zip(tokens["input_ids"].split(1), tokens["attention_mask"].split(1)))
    calibration, test = samples[:64], samples[64:]
    expected = _results(model, test)
    return Product(model, calibration, lambda run: float(F.cosine_similarity(_results(run, test), expected).mean()))


def whisper(data: Path) -> Product:
    """On spoken digits, padded to 30 seconds. The score is the SQNR against the float model, in dB."""
    from transformers import AutoFeatureExtractor, AutoModel

    name = "openai/whisper-tiny"
    model, extractor = HiddenStates(AutoModel.from_pretrained(name).encoder), AutoFeatureExtractor.from_pretrained(name)

    def features(clips: np.ndarray) -> list[tuple[Tensor]]:
        sounds = list(resample_poly(clips / 32768, 2, 1, axis=1))
        return [(x,) for x in extractor(sounds, sampling_rate=16000, return_tensors="pt").input_features.split(1)]

    digits = np.load(data / "digits.npz")
    calibration, test = features(digits["calibration"][::7]), features(digits["test"][::29])
    expected = _results(model.eval(), test)

    def sqnr_db(run: Any) -> float:
        return float(20 * torch.log10(expected.norm() / (_results(run, test) - expected).norm()))

    return Product(model, calibration, sqnr_db)


ENCODERS = {"minilm": minilm, "whisper": whisper}
