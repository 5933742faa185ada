"""What a report says, in words and tables."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, replace

from ..accuracy.fidelity import MIN_SQNR_DB, OutputFidelity, shortfalls
from ..targets.target import FIRMWARE_RESERVE
from .facts import Fusion, Layer, MemoryPlan, PartitionFacts, PortFacts
from .findings import Findings
from .layout import Cell, Headline, Row, Section, Table, Tone, amount, counted, dimensions, duration, size

Parts = Iterator[Table | str]
PLANS = {
    "offline": ("Offline plan", "Contiguous, aligned views. Stock TFLite Micro uses it."),
    "strided": ("Strided plan", "Views with gaps too. Only the simulator uses it, as a model of the NPU."),
}


def subtitle(report: Findings) -> str:
    return f"{report.chip.chip}, {report.chip.npu}" if report.chip else ""


def headlines(report: Findings) -> Iterator[Headline]:
    left, partitions = len(report.cpu_operators), counted(len(report.partitions), "partition")
    if not report.partitions and report.other_delegates:
        yield Headline("Delegation", Cell(report.other_delegates[0]), "its payload is opaque")
    elif not report.partitions or report.is_all_on_cpu:
        yield Headline("Delegation", Cell("Nothing on the NPU", "bad"), counted(left, "CPU operator"))
    elif left or report.other_delegates:
        others = counted(len(report.other_delegates), "other delegate")
        yield Headline("Delegation", Cell(counted(left, "CPU operator") if left else others, "warn"), partitions)
    elif report.chip:
        yield Headline(
            "Delegation", Cell("All on the NPU", "good"), f"{partitions}, {counted(len(report.layers), 'operator')}"
        )
    ram, flash = report.ram, report.flash
    weights = f"{size(flash.weight_bytes)} of weights" if report.partitions else ""
    if report.vela_problem:
        yield Headline("RAM", Cell("unknown", "warn"), "only Vela can tell")
    elif report.partitions or not report.other_delegates:
        at_least = "at least " * (bool(report.partitions) and ram.arena_bytes is None)
        yield _against("RAM", ram.total_bytes, ram.budget_bytes, "budget", at_least, "no SRAM budget")
    yield _against("Flash", flash.file_bytes, flash.chip_bytes, "on the chip", "", weights)
    if cpu := report.cpu:
        peak = f"; up to {size(cpu.peak_bytes)} live" if cpu.peak_bytes else ""
        yield Headline(
            "CPU work", Cell(_percent(cpu.share), share=cpu.share), f"{amount(cpu.operations)} operations{peak}"
        )
        if cpu.ram_bytes and not report.program.is_tflite:
            over: Tone = "bad" if ram.budget_bytes and cpu.ram_bytes > ram.budget_bytes else ""
            note = f"of RAM and {size(cpu.file_bytes)} of flash, as one file"
            yield Headline("In TFLite Micro", Cell(size(cpu.ram_bytes), over), note)
    if (estimate := report.estimate) and not report.is_all_on_cpu:
        yield Headline(
            "NPU time, estimated", Cell(duration(estimate.milliseconds)), f"{amount(estimate.cycles)} cycles"
        )
    if report.fidelity:
        worst = min(report.fidelity, key=lambda output: output.score_db)
        which = "against the float model" if len(report.fidelity) == 1 else f"{worst.name}, the worst output"
        yield Headline("Fidelity", _fidelity(worst), f"{which}; {_measured(worst)}")


def _fidelity(output: OutputFidelity) -> Cell:
    tone: Tone = "bad" if output.score_db < MIN_SQNR_DB else "warn" if output.score_db < 2 * MIN_SQNR_DB else ""
    return Cell(output.figure(), tone)


def _measured(output: OutputFidelity) -> str:
    """What the figure comes from, and the same figure on new data."""
    text = f"in {output.worst_part}, " * bool(output.worst_part) + f"typical of {counted(output.samples, 'sample')}"
    if output.held_back is None:
        return text
    return f"{text}; {output.figure(output.held_back)} on {output.held_back_samples:,} held back"


def _against(label: str, used: int, limit: int | None, of: str, prefix: str, otherwise: str) -> Headline:
    if not limit:
        return Headline(label, Cell(prefix + size(used)), otherwise)
    value = Cell(prefix + size(used), "bad" if used > limit else "", min(used / limit, 1))
    return Headline(label, value, f"{_percent(used / limit)} of {size(limit)} {of}")


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def sections(report: Findings, full: bool = True) -> list[Section]:
    contents = [
        ("Warnings", _warnings),
        ("Rewriting", _rewriting),
        ("Precision", _precision),
        ("CPU operators", _cpu_operators),
    ]
    if full:
        contents += [("Memory", _memory), ("Accuracy", _accuracy), ("Partitions", _partitions)]
        contents += [("Assumed about the chip", _assumptions), ("Fusions", _fusions), ("Layers", _layers)]
    found = (Section(title.split()[0].lower(), title, [*parts(report)]) for title, parts in contents)
    return [section for section in found if section.parts]


def partition_name(report: Findings, partition: PartitionFacts) -> str:
    several = any(other.method != partition.method for other in report.partitions)
    return f"{partition.method}, partition {partition.index}" if several else f"Partition {partition.index}"


def _warnings(report: Findings) -> Parts:
    ram, flash = report.ram, report.flash
    if ram.budget_bytes and ram.total_bytes > ram.budget_bytes:
        yield f"RAM is {size(ram.total_bytes - ram.budget_bytes)} over the budget. Compile with sram_budget to tile it."
    elif ram.budget_bytes and report.cpu and (excess := (report.cpu.ram_bytes or 0) - ram.budget_bytes) > 0:
        yield f"In TFLite Micro the RAM is {size(excess)} over the budget. Compile with a smaller sram_budget."
    if ram.fetches_weights:
        yield (
            "The weights do not fit in SRAM, and this NPU cannot read flash. The driver will copy them in as it goes, "
            "which is slower than estimated. Build the firmware with EXTERNAL_MEM, as the board files' README says."
        )
    if report.vela_problem:
        yield report.vela_problem.partition("\n")[0]
    if report.simulator_refusal:
        yield f"The simulator cannot run this file: {report.simulator_refusal}."
    if report.flaw:
        yield f"TFLite Micro cannot run this file, since {report.flaw}."
    if report.tflite_refusal:
        yield report.tflite_refusal
    if flash.chip_bytes and flash.file_bytes > flash.chip_bytes:
        yield f"The file is {size(flash.file_bytes - flash.chip_bytes)} larger than the chip's own flash."
    if missed := shortfalls(report.fidelity, MIN_SQNR_DB):
        yield f"{missed} The full report names the layers that lose the most."
    if any(output.is_dry_run for output in report.fidelity):
        yield "The float model hardly responds to this data, so the fidelity says little. Is the model trained?"
    if far := sorted({sample for output in report.fidelity for sample in output.far_samples}):
        yield f"Check the calibration samples that lie far outside the rest: {str(far[:8])[1:-1]}. They were left out."
    if assumed := ", ".join(dict.fromkeys(layer.op for layer in report.layers if layer.assumed)):
        yield f"No source confirms that this NPU runs {assumed}. Write the board files to see what its compiler says."


def _rewriting(report: Findings) -> Parts:
    if not (found := report.rewriting):
        return
    if found.kept:
        yield f"This is the original file, because {found.kept}."
    elif found.before and found.after:
        labels = "Arena, bytes", "Estimated cycles", "CPU operators", "File, bytes"
        rows = [
            (label, f"{old:,}", f"{new:,}", f"{new / old - 1:+.1%}" if old and new != old else "")
            for label, old, new in zip(labels, astuple(found.before), astuple(found.after))
            if old or new
        ]
        yield Table(["", ">Original", ">Now", ">Change"], rows)
    yield from found.notes


def _precision(report: Findings) -> Parts:
    rows = [
        (", ".join(each.layers), each.change, f"{each.gain_db:+.0f} dB", amount(each.estimated_cycles))
        for each in report.widenings
    ]
    if rows:
        importance = [each.gain_db for each in report.widenings]
        yield Table(["~Widened", "~Now runs", ">Gain", ">Est. cycles"], rows, importance=importance)


def _cpu_operators(report: Findings) -> Parts:
    left = report.cpu_operators
    if any(item.reason for item in left):
        rows = [(item.operator, item.module, item.source, item.reason, item.remedy) for item in left]
        examples = {item.reason: item for item in reversed(left)}
        importance = [1 + (examples[item.reason] is item) for item in left]
        yield Table(["`Operator", "`Module", "`Source", "~Reason", "~Remedy"], rows, importance=importance)
    elif left:
        yield "A .pte holds only their names. The report of compile gives each one's module, reason and remedy."
        counts = Counter(item.operator for item in left)
        yield Table(["`Operator", ">Calls"], [(name, f"{count:,}") for name, count in counts.items()])


def _memory(report: Findings) -> Parts:
    ram, flash = report.ram, report.flash

    def row(label: str, count: int | None, note: str, tone: Tone = "") -> list[Row]:
        return [] if count is None else [(label, Cell(f"{count:,}", tone), note)]

    by_vela = ram.fast_memory_bytes is not None
    weights = "the largest layer's, as an estimate of their buffer" if ram.fetches_weights else "the whole file"
    over: Tone = "bad" if ram.budget_bytes and ram.total_bytes > ram.budget_bytes else ""
    default = report.chip and ram.budget_bytes == report.chip.sram_budget
    rows = [
        *row("Activations", None if by_vela else ram.activation_bytes, "TFLite Micro's head"),
        *row("Arena", ram.arena_bytes, "by Vela's plan, " * by_vela + "with the interpreter's state"),
        *row("Fast memory", ram.fast_memory_bytes, "SRAM that the NPU works in, apart from the arena"),
        *row("Weights", ram.weight_bytes, f"{weights}, since the NPU cannot read flash"),
        *row("ExecuTorch's buffers", ram.executorch_bytes, "inputs, outputs, state and CPU operators"),
        *row("In all", ram.total_bytes, "over the budget" if over else "", over),
        *row("Budget", ram.budget_bytes, f"SRAM less {size(FIRMWARE_RESERVE)} for firmware" if default else "as given"),
    ]
    stored = [
        *row("Weights", flash.weight_bytes, "each stored once"),
        *row("File", flash.file_bytes, "what goes into flash"),
        *row("Chip's flash", flash.chip_bytes, "the file does not fit" * (flash.file_bytes > (flash.chip_bytes or 0))),
    ]
    if report.partitions:
        peak = max((partition.peak for partition in report.partitions), key=lambda layer: layer.live_bytes)
        yield f"Live tensors peak at {peak.live_bytes:,} bytes, in {peak}. A vendor's compiler plans its own arena."
        yield from [] if report.vela_problem else [Table(["RAM", ">Bytes", "~"], rows)]
        yield Table(["Flash", ">Bytes", "~"], stored)


def _accuracy(report: Findings) -> Parts:
    if not report.fidelity:
        return
    outputs = [
        (output.name, _fidelity(output), str(output.worst_sample), f"{output.worst_error:.3g}", _measured(output))
        for output in report.fidelity
    ]
    yield Table(["`Output", ">Fidelity", ">Worst sample", ">Its error", "~"], outputs)
    losses = [layer.loss for layer in report.noise]
    most = max(losses, default=0) or 1
    rows = [
        (
            layer.module or layer.source,
            layer.operator,
            f"{layer.sqnr_db:.1f} dB",
            f"{layer.clipped:.2%}",
            "weights" if layer.weight_loss > layer.activation_loss else "values" if layer.loss else "",
            Cell(f"{layer.loss:.1%}", share=layer.loss / most),
        )
        for layer in report.noise
    ]
    if rows:
        headings = ["`Layer", "`Operator", ">SQNR so far", ">Clipped", "Mostly its?", ">Est. loss"]
        yield "A layer's loss is its estimated share of the noise in the outputs."
        yield Table(headings, rows, importance=losses)


def _partitions(report: Findings) -> Parts:
    rows = [
        (
            partition_name(report, partition),
            f"{len(partition.layers):,}",
            amount(sum(layer.multiply_adds for layer in partition.layers)),
            size(partition.weight_bytes),
            size(partition.arena_bytes) if partition.arena_bytes else "",
            f"tiled, for {partition.extra_work:.1%} more multiply-adds" if partition.extra_work else "",
        )
        for partition in report.partitions
    ]
    if rows:
        yield Table(["", ">Operators", ">Multiply-adds", ">Weights", ">Arena", "~"], rows)
    for name, count in Counter(report.other_delegates).items():
        yield f"{name} runs {counted(count, 'partition')}, which this report cannot look into."
    ports = [*(("Input", port) for port in report.inputs), *(("Output", port) for port in report.outputs)]
    several = len({port.method for _, port in ports}) > 1
    rows_of_ports = [(side, f"{port.method}: " * several + port.name, *_describe(port)) for side, port in ports]
    yield Table(["", "`Name", "Shape", "Type", "Layout", "Quantization"], rows_of_ports)


def _describe(port: PortFacts) -> list[str]:
    encoding = f"scale {port.scale:.6g}, zero point {port.zero_point}" if port.scale else ""
    return [dimensions(port.shape), port.dtype, port.layout, encoding]


def _assumptions(report: Findings) -> Parts:
    if found := report.assumptions:
        rows = [(Cell(a.subject, "warn"), f"{a.count:,}", a.first.module or str(a.first), a.detail) for a in found]
        yield Table(["What", ">Uses", "`First in", "~"], rows)


def plans_of(partition: PartitionFacts) -> Iterator[tuple[str, MemoryPlan]]:
    return ((key, plan) for key in PLANS if (plan := getattr(partition, key)))


def _fusions(report: Findings) -> Parts:
    found: dict[str, list[tuple[PartitionFacts, Fusion]]] = {key: [] for key in PLANS}
    for partition in report.partitions:
        for key, plan in plans_of(partition):
            found[key] += [(partition, fusion) for fusion in plan.fusions]
    if not any(found.values()):
        return
    summary, tables = [], []
    for key, (title, meaning) in PLANS.items():
        outcomes = Counter(fusion.outcome for _, fusion in found[key])
        saved = sum(fusion.bytes_saved for _, fusion in found[key])
        summary.append((title, *(f"{outcomes[o]:,}" for o in ("made", "composed", "skipped")), f"{saved:,}", meaning))
        rows = [_fusion_row(report, *item) for item in found[key]]
        importance = [fusion.bytes_saved for _, fusion in found[key]]
        tables.append(Table([">#", "Copy", "`From", "Outcome", ">Bytes saved", "~Why"], rows, title, importance))
    yield Table(["", ">Made", ">Composed", ">Skipped", ">Bytes not copied", "~"], summary)
    if tables[0].rows == tables[1].rows:
        tables = [replace(tables[0], title="Both plans")]
    yield from (table for table in tables if table.rows)


def _fusion_row(report: Findings, partition: PartitionFacts, fusion: Fusion) -> Row:
    outcome = Cell(fusion.outcome, "warn" if fusion.outcome == "skipped" else "good")
    layer = partition.layers[fusion.operator]
    return (
        _number(report, partition, layer.index),
        fusion.kind,
        layer.place,
        outcome,
        f"{fusion.bytes_saved:,}",
        fusion.reason,
    )


def _number(report: Findings, partition: PartitionFacts, index: int) -> str:
    return f"{partition.index}.{index}" if len(report.partitions) > 1 else str(index)


def effort(layer: Layer) -> int:
    """The best measure that there is of the time that a layer takes."""
    return layer.multiply_adds if layer.estimated_cycles is None else layer.estimated_cycles


def _layers(report: Findings) -> Parts:
    if not report.partitions:
        return
    if report.chip and (model := report.chip.cycle_model):
        yield (
            "Cycles are estimates, fitted to published timings of whole networks. Left out of the fit, a network is "
            f"off by {model.mean_error:.0%} on average and {model.worst_error:.0%} at worst. "
            "Single layers are less certain, and CPU operators are not counted."
        )
    elif report.estimate:
        yield "Cycles are Vela's estimates. An operator that it fuses into another has none of its own."
    efforts = list(map(effort, report.layers))
    total, most = sum(efforts) or 1, max(efforts) or 1
    rows = [
        (
            _number(report, partition, layer.index),
            layer.op,
            layer.place,
            dimensions(layer.shape) + f" {layer.dtype}" * (layer.dtype != "int8"),
            size(layer.live_bytes),
            amount(layer.multiply_adds) if layer.multiply_adds else "",
            "" if layer.estimated_cycles is None else amount(layer.estimated_cycles),
            Cell(f"{effort(layer) / total:.1%}", share=effort(layer) / most),
        )
        for partition in report.partitions
        for layer in partition.layers
    ]
    headings = [">#", "Operator", "`From", "Output?", ">Live?", ">Multiply-adds?", ">Est. cycles", ">Share"]
    yield Table(headings, rows, importance=efforts)
