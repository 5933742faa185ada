"""The plain records that a report is made of. Their fields are the keys of its JSON."""

from dataclasses import dataclass

from ..ir import Origin, Shape


@dataclass(frozen=True)
class PortFacts:
    """An input or output of the model."""

    method: str
    name: str
    shape: Shape
    dtype: str
    layout: str  # of its bytes, "NCHW" or "NHWC", and empty unless it has four axes
    scale: float | None
    zero_point: int | None


@dataclass(frozen=True)
class Layer:
    """One operator of a partition's TFLite file."""

    index: int
    op: str
    origin: Origin
    shape: Shape
    dtype: str
    multiply_adds: int
    weight_bytes: int
    live_bytes: int
    estimated_cycles: int | None
    assumed: bool  # that the chip runs it

    @property
    def place(self) -> str:
        """The shortest way to find it in the PyTorch model."""
        return self.origin.module or self.origin.source or self.origin.operator

    def __str__(self) -> str:
        return f"{self.op} from {self.origin}" if self.place else f"{self.op}, operator {self.index}"


@dataclass(frozen=True)
class Placement:
    """The bytes from `offset` on, which a tensor holds from operator `first` through `last`. Inputs start at -1."""

    first: int
    last: int
    offset: int
    span: int
    shape: Shape
    role: str  # "input", "output", "view" or "activation"


@dataclass(frozen=True)
class Fusion:
    operator: int
    origin: Origin
    kind: str
    outcome: str
    reason: str
    bytes_saved: int


@dataclass(frozen=True)
class MemoryPlan:
    size: int
    tensors: tuple[Placement, ...]
    fusions: tuple[Fusion, ...]


@dataclass(frozen=True)
class PartitionFacts:
    method: str
    index: int
    file_bytes: int
    weight_bytes: int
    activation_bytes: int  # TFLite Micro's head
    arena_bytes: int | None  # enough for TFLite Micro to allocate
    extra_work: float | None  # the multiply-adds that tiling added, as a share of the model's own
    layers: tuple[Layer, ...]
    offline: MemoryPlan | None
    strided: MemoryPlan | None

    @property
    def peak(self) -> Layer:
        return max(self.layers, key=lambda layer: layer.live_bytes)


@dataclass(frozen=True)
class Ram:
    """Partitions run one after another, so the arena is that of the largest."""

    activation_bytes: int
    arena_bytes: int | None
    executorch_bytes: int | None  # None for a bare .tflite
    fast_memory_bytes: int | None  # the SRAM that an Ethos-U works in
    weight_bytes: int | None  # for an NPU that cannot read flash: the whole file, or the buffer that it passes through
    fetches_weights: bool
    total_bytes: int
    budget_bytes: int | None
    chip_bytes: int | None


@dataclass(frozen=True)
class Flash:
    weight_bytes: int
    file_bytes: int
    chip_bytes: int | None


@dataclass(frozen=True)
class CpuShare:
    """Of the one TFLite file that holds the whole program. A file with no memory plan has no RAM figures."""

    operators: int
    multiply_adds: int
    operations: int  # those, and one for each value that any other operator computes on
    share: float  # of all the operations
    peak_bytes: int | None  # of the tensors that are live during one of the CPU's operators
    arena_bytes: int | None  # of the whole file
    ram_bytes: int | None  # with the weights or the fast memory that the NPU needs beside it
    file_bytes: int


@dataclass(frozen=True)
class Estimate:
    """Of one call, on the NPU alone."""

    cycles: int
    milliseconds: float
    leave_one_out_error: float | None  # None for Vela's estimate


@dataclass(frozen=True)
class Figures:
    arena_bytes: int
    cycles: int | None  # estimated, if the target has an estimate
    cpu_operators: int
    file_bytes: int


@dataclass(frozen=True)
class Rewriting:
    """What `compile_tflite` did. The figures are None where only Vela could tell them, and did not."""

    kept: str  # why the result is the original, or empty if it is not
    before: Figures | None
    after: Figures | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Assumption:
    subject: str
    count: int
    first: Origin
    detail: str
