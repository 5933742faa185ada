"""What a report finds out about a program. Each part is worked out when it is first read."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from ..accuracy.fidelity import Diagnosis, LayerFidelity, OutputFidelity, Widening
from ..ir import Origin
from ..program import Program, TensorInfo
from ..targets import Evidence
from ..tflite import Model
from ..vendor import VendorModel
from .cpu import cpu_share
from .facts import Assumption, CpuShare, Estimate, Flash, Layer, PartitionFacts, PortFacts, Ram, Rewriting
from .partitions import measure
from .ram import ask_vela, total_ram

_BOUNDARY = ("quantized_decomposed::",)  # around another backend's partition, which no more counts than around ours


class Findings:
    """A saved file holds neither `fidelity`, which is of each output, nor what `diagnose` finds in each layer."""

    def __init__(
        self,
        program: Program,
        title: str = "model",
        fidelity: Iterable[OutputFidelity] = (),
        diagnose: Callable[[], Diagnosis] | None = None,
        widenings: Iterable[Widening] = (),
        rewriting: Rewriting | None = None,
    ) -> None:
        self.program, self.title, self.chip = program, title, program.target
        self.target = self.chip.name if self.chip else None
        self.fidelity, self._diagnose, self._methods = list(fidelity), diagnose, program.working_methods
        self.widenings, self.rewriting = list(widenings), rewriting
        self.other_delegates = [name for method in self._methods for name in method.other_delegates]
        ignored = _BOUNDARY if self.other_delegates else ()
        self.cpu_operators = [left for m in self._methods for left in m.on_cpu if not left.operator.startswith(ignored)]

    @property
    def inputs(self) -> list[PortFacts]:
        return [self._port(method.name, info) for method in self._methods for info in method.inputs if info.dtype]

    @property
    def outputs(self) -> list[PortFacts]:
        return [self._port(method.name, info) for method in self._methods for info in method.outputs if info.dtype]

    def _port(self, method: str, info: TensorInfo) -> PortFacts:
        layout = "" if len(info.shape) != 4 else "NHWC" if info.channels_last or self.program.is_tflite else "NCHW"
        encoding = (q.scale, q.zero_point) if (q := info.quantization) else (None, None)
        return PortFacts(method, info.name, info.shape, str(info.dtype), layout, *encoding)

    @property
    def _models(self) -> list[Model]:
        return [partition.model for method in self._methods for partition in method.partitions]

    @property
    def simulator_refusal(self) -> str | None:
        """Why the file cannot run on the host, if it cannot."""
        return next((model.refusal for model in self._models if model.refusal), None)

    @property
    def flaw(self) -> str:
        """Why TFLite Micro cannot run a `.tflite` until it is compiled."""
        return next((model.flaw for model in self._models), "")

    @property
    def is_compiled(self) -> bool:
        """By a vendor's compiler."""
        return any(model.is_compiled for model in self._models)

    @property
    def is_all_on_cpu(self) -> bool:
        """Of a `.tflite`. Reshapes are no work for an NPU."""
        work = sum(layer.op != "RESHAPE" for layer in self.layers)
        return self.program.is_tflite and 0 < work <= sum(left.operator != "RESHAPE" for left in self.cpu_operators)

    @cached_property
    def _vela(self) -> tuple[dict[bytes, VendorModel], str]:
        return ask_vela(self.program)

    @property
    def vela_problem(self) -> str:
        """Why memory and time are unknown, on a chip where only Vela can tell."""
        return self._vela[1]

    @cached_property
    def partitions(self) -> list[PartitionFacts]:
        return [
            measure(method.name, index, partition, self.program, self._vela[0])
            for method in self._methods
            for index, partition in enumerate(method.partitions)
            if partition.model.graph.nodes
        ]

    @cached_property
    def noise(self) -> list[LayerFidelity]:
        return list(self._diagnose().layers) if self._diagnose else []

    @property
    def layers(self) -> list[Layer]:
        return [layer for partition in self.partitions for layer in partition.layers]

    @cached_property
    def ram(self) -> Ram:
        activations = max((partition.activation_bytes for partition in self.partitions), default=0)
        arena = max(filter(None, (partition.arena_bytes for partition in self.partitions)), default=None)
        return total_ram(self.program, self._vela[0], activations, arena)

    @cached_property
    def _cpu(self) -> CpuShare | str | None:
        is_opaque = self.other_delegates or self.is_compiled
        return cpu_share(self.program) if self.cpu_operators and self.chip and not is_opaque else None

    @property
    def cpu(self) -> CpuShare | None:
        """None if nothing is on the CPU, or if there is a `tflite_refusal`."""
        return self._cpu if isinstance(self._cpu, CpuShare) else None

    @property
    def tflite_refusal(self) -> str | None:
        """Why the program cannot be one TFLite file, if an operator on the CPU prevents that."""
        return self._cpu if isinstance(self._cpu, str) else None

    @cached_property
    def flash(self) -> Flash:
        weights = sum(partition.weight_bytes for partition in self.partitions)
        return Flash(weights, len(self.program.file.data), self.chip.flash_bytes if self.chip else None)

    @cached_property
    def estimate(self) -> Estimate | None:
        """From Vela, or else from the target's cycle model. Of several methods, it is that of the slowest."""
        by_vela = self._vela[0]
        if not (self.chip and (by_vela or self.chip.cycle_model) and self.partitions) or self.is_compiled:
            return None
        if model := self.chip.cycle_model:
            each = ((p.method, sum(layer.estimated_cycles or 0 for layer in p.layers)) for p in self.partitions)
        else:
            each = ((m.name, by_vela[p.payload].cycles or 0) for m in self._methods for p in m.partitions)
        by_method: dict[str, int] = defaultdict(int)
        for method, cycles in each:
            by_method[method] += cycles
        total = max(by_method.values())
        return Estimate(total, 1000 * total / self.chip.clock_hz, model.mean_error if model else None)

    @cached_property
    def assumptions(self) -> list[Assumption]:
        """What the model relies on that no document or observation of the chip confirms."""
        if not (chip := self.chip):
            return []
        uses: dict[tuple[str, str], list[Origin]] = defaultdict(list)
        for layer in self.layers:
            if layer.assumed:
                detail = f"No source confirms that the {chip.chip} runs it. If not, the board files name it."
                uses[layer.op + " in int16" * (layer.dtype == "int16"), detail].append(layer.origin)
        for partition in self.partitions if chip.strides.evidence is Evidence.ASSUMED else ():
            if partition.offline and partition.strided:
                copies = {(f.operator, f.bytes_saved) for f in partition.offline.fusions}
                for fusion in partition.strided.fusions:
                    if fusion.bytes_saved and (fusion.operator, fusion.bytes_saved) not in copies:
                        detail = "The strided plan takes it that the NPU can address them. No board file relies on it."
                        uses["Strided views", detail].append(fusion.origin)
        return [Assumption(subject, len(found), found[0], detail) for (subject, detail), found in uses.items()]
