"""Compiling kernels with Numba, keeping them between starts, and running them on torch's threads."""

import contextlib
import ctypes
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, overload
from torch import Tensor

from polystage.platforms.folders import cache_folder

Compiled = Callable[..., Any]
Listener = Callable[[Compiled, Sequence[Any], list[Any]], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def _borrow_openmp() -> bool:
    """Let kernels call the OpenMP runtime that torch loaded. A second pool would spin against the first."""
    library = ctypes.CDLL(torch._C.__file__)
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    if not all(hasattr(library, name) for name in names):
        return False
    for name in names:
        binding.add_symbol(f"torch_{name}", ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
    return True


THREADED = _borrow_openmp()


def _cache_folder() -> str:
    # Numba notices a change only in the file that defines a kernel, not in the files whose code it inlines.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return str(cache_folder() / "kernels" / hashlib.sha256(sources + bytes([THREADED])).hexdigest()[:16])


_CACHE = _cache_folder()


def routine(function: Compiled) -> Compiled:
    """A function that only compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def by_types(choose: Callable[..., Compiled]) -> Compiled:
    """A routine whose body is the function that ``choose`` returns for its argument types. No other is compiled."""
    overload(choose, jit_options={"no_cpython_wrapper": True, **_OPTIONS}, strict=False)(choose)
    return choose


def kernel(function: Compiled) -> Compiled:
    """A function that Python calls through ``launch``. Its machine code is kept on disk."""
    outer, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = outer


def launch(compiled: Compiled, out: Tensor, *arguments: Any) -> Tensor:
    """Call a kernel with each tensor as its address, and return ``out``.

    Nothing runs on the meta device. Callers allocate all memory through torch, so a profile run still sees it.
    """
    if not out.is_meta:
        values = [each.data_ptr() if type(each) is Tensor else each for each in (out, *arguments)]
        compiled(*values)
        if listener := _listener.get():
            listener(compiled, (out, *arguments), values)
    return out


def resolved(compiled: Any, values: Sequence[Any]) -> Compiled:
    """The kernel's code for arguments of these types, which is then called without working them out again."""
    return compiled.compile(tuple(map(numba.typeof, values)))


@contextlib.contextmanager
def observe_launches(listener: Listener) -> Iterator[None]:
    """Tell the listener of this thread's launches: the kernel, its arguments as given, and as it got them."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def threaded(function: Compiled) -> Compiled:
    """Turn ``f(share, shares, *rest)`` into ``f(threads, *rest)``, which runs every share and waits for all."""
    task: Any = routine(function)

    def fork(typing: Any, threads: Any, *rest: Any) -> Any:
        packed = types.StarArgTuple.from_types([types.unliteral(each) for each in rest])
        compiled = task.get_compile_result(types.void(types.int64, types.int64, *packed))

        def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            word, half, whole = cgutils.voidptr_t, ir.IntType(32), ir.IntType(64)
            entry_type = ir.FunctionType(ir.VoidType(), [word])
            entry = ir.Function(builder.module, entry_type, builder.module.get_unique_name("share"))
            entry.linkage = "internal"
            inside = ir.IRBuilder(entry.append_basic_block())
            numbers = [whole(0), whole(1)]
            if THREADED:
                queries = ("omp_get_thread_num", "omp_get_num_threads")
                numbers = [inside.sext(_openmp(inside, name, half, []), whole) for name in queries]
            shared = inside.load(inside.bitcast(entry.args[0], values[1].type.as_pointer()))
            arguments = numbers + cgutils.unpack_tuple(inside, shared)
            context.call_internal_no_propagate(inside, compiled.fndesc, compiled.signature, arguments)
            inside.ret_void()

            slot = builder.bitcast(cgutils.alloca_once_value(builder, values[1]), word)
            if THREADED:
                _openmp(builder, "GOMP_parallel", ir.VoidType(), [entry, slot, builder.trunc(values[0], half), half(0)])
            else:
                builder.call(entry, [slot])
            return context.get_dummy_value()

        return types.void(types.int64, packed), emit

    return intrinsic(fork)


def _openmp(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: list[ir.Value]) -> ir.Value:
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"torch_{name}"), arguments)
