"""Runs int8 and int16 models on the host, bit for bit as TFLite Micro does. See docs/simulator.md."""

from .evaluator import Evaluator, evaluate
from .simulator import Simulator

__all__ = ["Evaluator", "Simulator", "evaluate"]
