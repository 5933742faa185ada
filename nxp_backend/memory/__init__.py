"""Decides the order of operators, which of them run in bands, and where every tensor lives."""

from .fusion import Addressing, Fusion, Kind, Outcome
from .liveness import Lifetime, lifetimes, live_bytes
from .micro import BOARD, MicroArena, micro_arena
from .planner import Plan, plan, plan_as_given
from .verifier import verify_arena
