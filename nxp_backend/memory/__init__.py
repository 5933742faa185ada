"""Decides the order of operators, which of them run in bands, and where every tensor lives."""

from .fusion import Fusion, Kind, Outcome, Rule
from .liveness import Lifetime, lifetimes, live_bytes
from .micro import MicroArena, micro_arena
from .planner import Plan, plan
from .tiling import multiply_adds
from .verifier import verify_arena

__all__ = [
    "Fusion",
    "Kind",
    "Lifetime",
    "MicroArena",
    "Outcome",
    "Plan",
    "Rule",
    "lifetimes",
    "live_bytes",
    "micro_arena",
    "multiply_adds",
    "plan",
    "verify_arena",
]
