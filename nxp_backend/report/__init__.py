"""What became of a model: in a terminal, as JSON and as one HTML page. Nothing here imports torch."""

from .facts import CpuOperator
from .report import Report
from .sources import CompiledReport, inspect

__all__ = ["CompiledReport", "CpuOperator", "Report", "inspect"]
