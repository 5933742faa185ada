"""Runs TFLite models on the host as TFLite Micro does, bit for bit in int8 and int16. See docs/simulator.md."""

from .evaluator import Evaluator, evaluate
from .simulator import Simulator, StandInSimulator
