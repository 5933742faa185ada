"""Compiles each variant of a kernel when it is first needed, and keeps its machine code on disk."""

import hashlib
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from ...files import cache_directory, write_atomically
from .language import Kernel
from .machine import Machine

Definition = Callable[..., None]

_LOCK = threading.Lock()  # LLVM's engine is not safe for threads.
_DIGEST_BYTES = 32


@cache
def address_of(machine: Machine, define: Definition, *variant: Hashable) -> int:
    """Where the code of `define(kernel, *variant)` is, for as long as the process lives."""
    identity = repr((_fingerprint(), machine, define.__name__, variant))
    name = f"{define.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
    with _LOCK:
        engine = _engine(machine)
        if not engine.get_function_address(name):
            code = _cached(name, lambda: machine_code(name, machine, define, *variant))
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
        return engine.get_function_address(name)


def machine_code(name: str, machine: Machine, define: Definition, *variant: Hashable) -> bytes:
    kernel, target = Kernel(name, machine), _target(machine)
    define(kernel, *variant)
    kernel.leave(0)
    kernel.module.data_layout = str(target.target_data)
    module = llvm.parse_assembly(str(kernel.module), llvm.create_context())
    module.verify()
    # Kernels are vectorized and unrolled as they are written.
    options = llvm.PipelineTuningOptions(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(target, options)
    passes.getModulePassManager().run(module, passes)
    return target.emit_object(module)


def _cached(name: str, build: Callable[[], bytes]) -> bytes:
    """A damaged file is rebuilt, and a cache that cannot be written only costs time."""
    path = cache_directory() / "kernels" / name
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code = build()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(code).digest() + code)
    return code


@cache
def _fingerprint() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return llvmlite.__version__ + hashlib.sha256(sources).hexdigest()


def _target(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, opt=2, codemodel="jitdefault", jit=True)


@cache
def _engine(machine: Machine) -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), _target(machine))
