"""LLVM: from a kernel to object code, and from object code to addresses. Imported on first use."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm

from solvers.cpu.jit import system
from solvers.cpu.jit.builder import Builder
from solvers.cpu.jit.isa import Isa, host_isa
from solvers.cpu.jit.kernel import Kernel

# "no-builtins" keeps LLVM from replacing short loops with calls to the C library.
_ATTRIBUTES = 'attributes #0 = { nounwind "no-builtins" "min-legal-vector-width"="512" }'
# The processor's name is for scheduling. It implies these too, which a virtual machine may hide.
_UNCHECKED = ("-bmi", "-bmi2", "-lzcnt", "-movbe", "-avx512cd")
_TUNING = ("+fast-dpwssd",)  # or LLVM splits that instruction in two


def object_code(kernel: Kernel, isa: Isa) -> bytes:
    with _optimised(kernel, isa) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(kernel: Kernel, isa: Isa) -> str:
    with _optimised(kernel, isa) as (machine, module):
        return str(machine.emit_assembly(module))


def load(code: bytes, functions: int, isa: Isa) -> tuple[int, ...]:
    """Map object code into this process for good, and return the addresses of its functions."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(isa))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    # Workers may still be spinning in this code while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    engine.close = lambda: None
    return tuple(engine.get_function_address(f"routine{index}") for index in range(functions))


@contextmanager
def _optimised(kernel: Kernel, isa: Isa) -> Iterator[tuple[Any, Any]]:
    functions, declarations, features = [], set(), set()
    for index, emit in enumerate(kernel.emitters):
        k = Builder(isa)
        emit(k, *kernel.options)
        functions.append(k.finish(f"routine{index}"))
        declarations |= k.declarations
        features |= k.features
    machine = _target_machine(isa, *sorted(features))
    text = "\n".join([*functions, *sorted(declarations), _ATTRIBUTES])
    # Left to the garbage collector, the context could be freed before its module, which crashes.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # Kernels arrive vectorised and unrolled, so only the clean-up passes are worth their time.
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        yield machine, module


def _target_machine(isa: Isa, *extensions: str) -> Any:
    """Code depends on the instruction set alone, so a cache can move between processors."""
    host = host_isa()
    native = host is not None and isa.architecture == host.architecture
    _initialise(native)
    triple = llvm.get_process_triple() if native else f"{isa.architecture}-unknown-linux-gnu"
    features = ",".join(
        [
            *(f"+{feature}" for feature in isa.features + extensions),
            *(_UNCHECKED + _TUNING if isa.is_x86 else ()),
            *(["+prfchw"] if isa.has_masks else ()),  # a hint, which every processor with AVX-512 takes
        ]
    )
    cpu = {"avx2": "x86-64-v3", "avx512": "x86-64-v4"}.get(isa.name, "")
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


@functools.cache
def _initialise(native: bool) -> None:
    if native:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        for name, address in system.helper_functions().items():
            llvm.add_symbol(name, address)
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
