"""Gives a written file back what the IR does not hold of the file that its graph was read from."""

import copy
import io
import zipfile
import zlib
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..errors import FileFormatError
from ..ir import Graph, Node, Op, Tensor
from ..ir.ops import operators
from . import metadata
from .tables import as_format_errors, listed, packed, tables_of, unpack

STAND_IN = b"NxpCall"
_PLANS = (metadata.OFFLINE.encode(), metadata.STRIDED.encode())
_MAX_ARCHIVE_BYTES = 1 << 28


def restored(data: bytes, graph: Graph) -> bytes:
    """`data` has stand-ins for the CALLs of `graph`, and may have been through another compiler since."""
    calls = [node for node in graph.nodes if node.op is Op.CALL]
    if not calls:
        return data
    with as_format_errors():
        graft = _Graft(unpack(data), calls[0]["operator"].source)
        graft.replace_stand_ins(graph)
        graft.add_subgraphs()
        return packed(graft.model)


def in_place_of(original: bytes, data: bytes) -> bytes:
    """`data`, with the ports, subgraphs, signatures, metadata and associated files of its original."""
    with as_format_errors():
        graft = _Graft(unpack(data), tables_of(original))
        graft.add_subgraphs()
        graft.add_description()
        return _with_archive(packed(graft.model), original)


def _with_archive(data: bytes, original: bytes) -> bytes:
    """TensorFlow's metadata tools append labels as a zip, whose offsets count from the file's start."""
    if not zipfile.is_zipfile(io.BytesIO(original)):
        return data
    try:
        archive = zipfile.ZipFile(io.BytesIO(original))
        if sum(member.file_size for member in archive.infolist()) > _MAX_ARCHIVE_BYTES:
            raise zipfile.BadZipFile("they are too large")
        with zipfile.ZipFile(file := io.BytesIO(data), "a") as appended:
            for member in archive.infolist():
                appended.writestr(copy.copy(member), archive.read(member))
    except (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, EOFError) as error:
        raise FileFormatError(f"The files that are appended to the model are corrupt: {error}.") from None
    return file.getvalue()


def _changed(table: Any, **fields: Any) -> Any:
    table = copy.copy(table)
    vars(table).update(fields)
    return table


class _Graft:
    """Copies tables from `source` into `model`, with whatever they name by index."""

    def __init__(self, model: Any, source: Any) -> None:
        self.model, self.source, self.main, self.old = model, source, model.subgraphs[0], source.subgraphs[0]
        self._buffers = {b"": 0}  # The schema keeps buffer 0 empty.
        self._statics: dict[int, int] = {}
        self._plan = next((entry for entry in model.metadata or () if entry.name == _PLANS[0]), None)
        self._offsets = metadata.unpack(bytes(model.buffers[self._plan.buffer].data))[3:] if self._plan else []

    def _buffer(self, data: Any) -> int:
        if (key := b"" if data is None else bytes(data)) not in self._buffers:
            self._buffers[key] = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(key, np.uint8) if key else None))
        return self._buffers[key]

    def _with_buffer(self, table: Any) -> Any:
        return _changed(table, buffer=self._buffer(self.source.buffers[table.buffer].data))

    def _operator(self, table: Any, **fields: Any) -> Any:
        code, codes = self.source.operatorCodes[table.opcodeIndex], self.model.operatorCodes
        codes += [code] * (code not in codes)
        return _changed(table, opcodeIndex=codes.index(code), debugMetadataIndex=-1, **fields)

    def _describe(self, index: int, old: int, shape: Any) -> None:
        """Its shape is now fixed, and need not be the one that was stated."""
        self.main.tensors[index] = _changed(self._with_buffer(self.old.tensors[old]), shape=shape, shapeSignature=None)

    def _static(self, old: int, tensor: Tensor | None) -> int:
        """A constant, a variable, a handle or an LSTM's intermediate. Operators that shared it still do."""
        if old not in self._statics:
            table = self._with_buffer(self.old.tensors[old])
            if tensor and tensor.size and not table.isVariable and self.model.buffers[table.buffer].data is None:
                table.buffer, table.shape = self._buffer(tensor.values.tobytes()), list(tensor.shape)  # it was folded
            self._statics[old] = len(self.main.tensors)
            self.main.tensors.append(table)
        return self._statics[old]

    def _true_operator(self, node: Node, stand_in: Any) -> Any:
        kept, fields = node["operator"], dict[str, list[int]]()
        for side in ("inputs", "outputs", "intermediates"):
            passed, fields[side] = iter(listed(getattr(stand_in, side))[1:]), []
            for old in listed(getattr(kept.table, side)):
                if (tensor := kept.tensors.get(old)) and not tensor.is_constant and side != "intermediates":
                    self._describe(index := next(passed), old, np.array(tensor.shape, np.int32))
                else:
                    index = old if old == -1 else self._static(old, tensor)
                fields[side].append(index)
        return self._operator(kept.table, **fields | {"intermediates": fields["intermediates"] or None})

    def replace_stand_ins(self, graph: Graph) -> None:
        main, nodes, tokens = self.main, operators(graph), set[int]()
        names = [table.name for table in main.tensors]
        for position, operator in enumerate(main.operators):
            if self.model.operatorCodes[operator.opcodeIndex].customCode == STAND_IN:
                tokens |= {operator.inputs[0], operator.outputs[0]}
                main.operators[position] = self._true_operator(nodes[int(bytes(operator.customOptions))], operator)
        for table, name in zip(main.tensors, names):
            table.name = name
        # Now that nothing needs the tokens or the stand-ins' code, the rest move up.
        numbers = {old: new for new, old in enumerate(i for i in range(len(main.tensors)) if i not in tokens)} | {
            -1: -1
        }
        codes = sorted({operator.opcodeIndex for operator in main.operators})
        main.outputs = [index for index in listed(main.outputs) if index not in tokens]
        for table in (main, *main.operators):
            for side in ("inputs", "outputs", "intermediates"):
                if (indices := getattr(table, side, None)) is not None:
                    setattr(table, side, np.array([numbers[index] for index in indices], np.int32))
        for operator in main.operators:
            operator.opcodeIndex = codes.index(operator.opcodeIndex)
        self.model.operatorCodes = [self.model.operatorCodes[index] for index in codes]
        main.tensors = [table for index, table in enumerate(main.tensors) if index not in tokens]
        self._offsets = [offset for index, offset in enumerate(self._offsets) if index not in tokens]

    def add_subgraphs(self) -> None:
        """They stay as they were, and TFLite Micro places their tensors around the plan."""
        for subgraph in self.source.subgraphs[len(self.model.subgraphs) :]:
            tensors, listing = (
                map(self._with_buffer, subgraph.tensors or ()),
                map(self._operator, subgraph.operators or ()),
            )
            self.model.subgraphs.append(
                _changed(subgraph, tensors=[*tensors], operators=[*listing], debugMetadataIndex=-1)
            )
        if self._plan:
            count = sum(len(subgraph.tensors) for subgraph in self.model.subgraphs)
            words = metadata.pack(
                0, len(self.model.subgraphs), count, *self._offsets, *[-1] * (count - len(self._offsets))
            )
            self.model.buffers[self._plan.buffer].data = np.frombuffer(words, np.uint8)

    def add_description(self) -> None:
        model, source, main = self.model, self.source, self.main
        ports = dict(
            zip(listed(self.old.inputs) + listed(self.old.outputs), listed(main.inputs) + listed(main.outputs))
        )
        for old, index in ports.items():
            self._describe(index, old, main.tensors[index].shape)

        def renumbered(maps: Any) -> list[Any]:
            if any(each.tensorIndex not in ports for each in maps or ()):
                raise FileFormatError("A signature of the file names a tensor that is neither an input nor an output.")
            return [_changed(each, tensorIndex=ports[each.tensorIndex]) for each in maps or ()]

        model.signatureDefs = source.signatureDefs and [
            each
            if each.subgraphIndex
            else _changed(each, inputs=renumbered(each.inputs), outputs=renumbered(each.outputs))
            for each in source.signatureDefs
        ]
        entries, origins = source.metadata or [], metadata.ORIGINS.encode()
        # The strided plan is for files of one subgraph. Origins are renewed only where the original had them.
        renewed = [*_PLANS[: 1 + (len(model.subgraphs) == 1)], *(each.name for each in entries if each.name == origins)]
        for entry in model.metadata:
            if entry.name in (*_PLANS, origins) and entry.name not in renewed:
                model.buffers[entry.buffer].data = None
        stale = (*_PLANS, origins, b"buffer_location")  # The weights are now inside the flatbuffer.
        theirs = [self._with_buffer(entry) for entry in entries if entry.name not in stale]
        model.metadata = theirs + [entry for entry in model.metadata if entry.name in renewed]
        if buffers := listed(source.metadataBuffer):
            model.metadataBuffer = [self._buffer(source.buffers[index].data) for index in buffers]
        model.description, main.name = source.description, self.old.name
