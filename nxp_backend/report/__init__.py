"""What became of a model."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Report:
    target: str
    partitions: int
    cpu_operators: list[Any]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return "\n".join([f"{self.target}: {self.partitions} partitions", *map(str, self.cpu_operators)])
