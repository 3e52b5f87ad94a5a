"""Declaring a model's parameters and state, for the planner on the meta device and for the loader alike."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from polystage.models.batch import PagedSpec, SlotSpec
from polystage.models.checkpoint.conversion import Conversion
from polystage.models.checkpoint.layouts import MISMATCH
from polystage.models.checkpoint.weights import Checkpoint, Weight
from polystage.models.state_shard import StateShard
from polystage.platforms.collectives import Mesh
from polystage.platforms.cpu.memory import return_freed_memory
from polystage.platforms.errors import PolystageError
from polystage.platforms.kernels import Kernels
from polystage.platforms.reference.activation import SILU, Activation
from polystage.platforms.reference.matrix import Matrix, MatrixSpec, MatrixVariant
from polystage.platforms.reference.quantization import QuantizedRows

LOADERS = 4  # threads that read and convert weights


@dataclass(frozen=True)
class ModelContext:
    """Where and how one rank computes."""

    device: torch.device
    dtype: torch.dtype
    kernels: Kernels = field(default_factory=Kernels)
    mesh: Mesh = field(default_factory=Mesh)
    # "expanded" decodes a quantised checkpoint at load, "packed" as it is used; "int8" and "int4" convert at load.
    # "w8a16" and "w8a8" are as "packed", but for FP8 and MXFP4, which they convert to int8.
    weights: str = "expanded"
    tile: int = 0  # as ``FrameLimits.tile``


@dataclass
class Parameter:
    """Allocated, and empty until ``load`` is called."""

    value: Tensor | Matrix
    load: Callable[[], None]
    overhead: int  # the most host memory that loading it takes


@dataclass(frozen=True)
class WeightBuilder:
    """A prefix of tensor names. ``builder / "mlp"`` is a longer one that adds to the same declarations."""

    checkpoint: Checkpoint
    ctx: ModelContext
    prefix: str = ""
    parameters: list[Parameter] = field(default_factory=list)
    states: list[PagedSpec | SlotSpec] = field(default_factory=list)
    shards: list[StateShard] = field(default_factory=list)  # one for each state
    optional_kernels: set[str] = field(default_factory=set)
    expert_maps: list[Any] = field(default_factory=list)  # the ``ExpertMap`` of each layer whose experts are spread

    def __truediv__(self, name: str | int) -> "WeightBuilder":
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def unquantized(self) -> "WeightBuilder":
        """The same, for weights that are never quantised."""
        return replace(self, ctx=replace(self.ctx, weights="expanded"))

    def find(self, *names: str) -> str | None:
        """The first of these that the checkpoint has, as a tensor or as a module with a weight."""
        return next((name for name in names if self.prefix + name in self.checkpoint), None)

    def shape(self, name: str) -> tuple[int, ...] | None:
        """That of a stored tensor, if there is one."""
        return self.checkpoint.shape(self.prefix + name)

    def weight(self, name: str, *shape: int) -> Weight:
        return self.checkpoint.weight(self.prefix + name, *shape)

    def flat(self, name: str, *shape: int) -> Weight:
        return self.checkpoint.flat(self.prefix + name, *shape)

    def added_bias(self) -> Weight | None:
        """The bias that a quantiser's smoothing gave to the norm that this builder's prefix names, if any."""
        return self.checkpoint.added_bias(self.prefix.removesuffix("."))

    def linear(self, module: str, outputs: int, inputs: int) -> Weight:
        """The matrix of a linear layer. An empty name means the module that this builder's prefix names."""
        return self.checkpoint.linear((self.prefix + module).removesuffix("."), outputs, inputs)

    def stacked(self, name: str, experts: int, outputs: int, inputs: int, transposed: bool = False) -> list[Weight]:
        """Each expert's matrix, from a tensor of [experts, outputs, inputs] or from its quantised form."""
        return self.checkpoint.stacked(self.prefix + name, experts, outputs, inputs, transposed)

    def linears(self, modules: dict[str, int], inputs: int, fused: tuple[str, ...]) -> list[Weight]:
        """The weights of modules with the same input, stored apart or one after another under a ``fused`` name."""
        name = self.find(*fused)
        if name is None:
            return [self.linear(module, outputs, inputs) for module, outputs in modules.items()]
        whole, parts, start = self.linear(name, sum(modules.values()), inputs), [], 0
        for outputs in modules.values():
            parts.append(whole.narrow(rows=range(start, start + outputs)))
            start += outputs
        return parts

    def vector(self, *parts: Weight, dtype: torch.dtype | None = None, plus: float = 0) -> Tensor:
        """Declare a vector made of ``parts``, end to end, with ``plus`` added to every value."""
        size = sum(len(part.rows) * len(part.columns) for part in parts)
        value = torch.empty(size, dtype=dtype or self.ctx.dtype, device=self.ctx.device)

        def load() -> None:
            read = torch.cat([part.read().flatten().to(value.dtype) for part in parts])
            value.copy_(read + plus if plus else read)

        self.parameters.append(Parameter(value, load, 16 * size))
        return value

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Declare a small tensor that is used as it is."""
        return self.vector(self.weight(name, *shape), dtype=dtype).view(shape)

    def indices(self, name: str, limit: int, rows: int, columns: int) -> Tensor:
        """Declare a table of whole numbers below ``limit``."""
        stored = self.checkpoint.integers(self.prefix + name, rows, columns)
        value = torch.empty(rows, columns, dtype=torch.int64, device=self.ctx.device)

        def load() -> None:
            read = stored.read()
            if read.min() < 0 or read.max() >= limit:
                raise PolystageError(f"{self.prefix}{name} holds numbers outside 0 to {limit - 1}. {MISMATCH}")
            value.copy_(read)

        self.parameters.append(Parameter(value, load, 2 * value.nbytes))
        return value

    def matrix(
        self,
        *parts: Weight,
        gated: bool = False,
        activation: Activation = SILU,
        dtype: torch.dtype | None = None,
        weights: str | None = None,
    ) -> Matrix:
        """Declare a matrix whose rows are those of ``parts``, in order. The other settings override the context's."""
        conversion = Conversion(list(parts), weights or self.ctx.weights, dtype or self.ctx.dtype)
        if dtype and isinstance(conversion.stored, torch.dtype):
            conversion.stored = dtype  # whatever the file has, so that a plan from the configs alone is right
        value = self._declare([list(parts)], conversion, gated, False, dtype or self.ctx.dtype, activation)
        self._add_bias(value, parts, self.checkpoint.added_bias)
        return value

    def table(self, weight: Weight) -> Matrix:
        """Declare an embedding or an output head. Nothing averages out an error there, so four bits are too few."""
        return self.matrix(replace(weight, module=""), weights="int8" if self.ctx.weights == "int4" else None)

    def stack(
        self,
        groups: list[list[Weight]],
        gated: bool = False,
        activation: Activation = SILU,
        biases: Sequence[Weight] = (),
    ) -> Matrix:
        """Declare one matrix per expert, all of one shape. ``biases``, end to end, have a value for every row."""
        parts = [part for each in groups for part in each]
        conversion = Conversion(parts, self.ctx.weights, self.ctx.dtype)
        value = self._declare(groups, conversion, gated, True, self.ctx.dtype, activation)
        if biases:
            value.bias = self.vector(*biases).view(len(groups), -1)
        else:
            self._add_bias(value, parts, self.checkpoint.folded_bias)
        return value

    def derived(self, shape: tuple[int, ...], compute: Callable[[], Tensor]) -> Tensor:
        """Declare a small tensor that is worked out on the host at load."""
        value = torch.empty(shape, dtype=self.ctx.dtype, device=self.ctx.device)

        def load() -> None:
            value.copy_(compute().to(value.dtype))

        self.parameters.append(Parameter(value, load, 16 * value.numel()))
        return value

    def derived_matrices(
        self, count: int, rows: int, columns: int, compute: Callable[[], Iterable[Tensor]]
    ) -> list[Matrix]:
        """Declare matrices that are worked out together on the host at load, in a few times their own room."""
        ctx = self.ctx
        values = [ctx.kernels.matrix(MatrixSpec(rows, columns, ctx.dtype), ctx.dtype, ctx.device) for _ in range(count)]

        def load() -> None:
            for value, block in zip(values, compute(), strict=True):
                value.write(0, 0, block)

        self.parameters.append(Parameter(values[0], load, 12 * count * rows * columns))
        self.parameters.extend(Parameter(value, lambda: None, 0) for value in values[1:])
        return values

    def _declare(
        self,
        groups: list[list[Weight]],
        conversion: Conversion,
        gated: bool,
        routed: bool,
        dtype: torch.dtype,
        activation: Activation,
    ) -> Matrix:
        rows, columns = sum(len(part.rows) for part in groups[0]), len(groups[0][0].columns)
        spec = MatrixSpec(rows, columns, conversion.stored, len(groups), gated, routed, activation)
        value = self.ctx.kernels.matrix(spec, dtype, self.ctx.device)

        def load() -> None:
            for group, parts in enumerate(groups):
                write_blocks(value, group, conversion.all_blocks(parts))

        self.parameters.append(Parameter(value, load, conversion.overhead))
        return value

    def _add_bias(self, matrix: Matrix, parts: Sequence[Weight], find: Callable[[str], Weight | None]) -> None:
        """Give it any biases that smoothing added to its modules, unless its layer turns out to have its own."""
        if parts[0].columns.start:  # of the ranks that share out the columns, one adds the bias
            return
        spec, biases = matrix.spec, [find(part.module) if part.module else None for part in parts]
        if not any(biases):
            return
        value = torch.empty(spec.groups * spec.rows, dtype=matrix.dtype, device=self.ctx.device)
        matrix.bias = value.view(spec.groups, -1) if spec.routed else value

        def load() -> None:
            if self.checkpoint.declares_bias(parts[0].module):
                matrix.bias = None
                return
            value.copy_(read_biases(parts, biases, value.dtype))

        self.parameters.append(Parameter(value, load, 16 * len(value)))

    def state(self, spec: PagedSpec | SlotSpec, **shard: Any) -> int:
        """Declare what a layer keeps between steps, as a ``StateShard``. Returns its index in ``Batch.states``."""
        self.shards.append(StateShard(self.prefix, **shard))
        self.states.append(spec)
        if not isinstance(spec, SlotSpec) and spec.window:
            self.uses("window")
        return len(self.states) - 1

    def uses(self, kernel: str) -> None:
        """Declare that a layer calls one of the optional kernels."""
        self.optional_kernels.add(kernel)

    @property
    def nbytes(self) -> int:
        return sum(parameter.value.nbytes for parameter in self.parameters)

    @property
    def weight_format(self) -> str:
        """The format that holds most of the matrices' bytes."""
        sizes: Counter[str] = Counter()
        for parameter in self.parameters:
            if isinstance(parameter.value, Matrix):
                sizes[parameter.value.format] += parameter.value.nbytes
        return sizes.most_common(1)[0][0] if sizes else str(self.ctx.dtype).removeprefix("torch.")

    @property
    def native(self) -> bool:
        """Whether kernels read most of the packed bytes as they are."""
        packed = (each.value for each in self.parameters if isinstance(each.value, Matrix) and each.value.packing)
        return sum(each.nbytes if each.native else -each.nbytes for each in packed) >= 0

    @property
    def forms(self) -> frozenset[MatrixVariant | str]:
        """The kinds of matrix and the optional kernels that have been declared, and so the code that will run."""
        matrices = (each.value.spec.form for each in self.parameters if isinstance(each.value, Matrix))
        return frozenset([*matrices, *self.optional_kernels])

    @property
    def load_overhead(self) -> int:
        """The most host memory that ``load`` uses beyond the parameters."""
        files = sum(each.overhead for each in self.checkpoint.state_dicts)
        return files + sum(sorted(parameter.overhead for parameter in self.parameters)[-LOADERS:])

    def load(self, progress: Callable[[float], None] = lambda fraction: None) -> None:
        """Fill every parameter that has been declared."""
        done, total = 0, self.nbytes
        with _loading_map(self.ctx.device) as load_all:
            loads = load_all(torch.inference_mode()(lambda each: each.load()), self.parameters)
            for parameter, _ in zip(self.parameters, loads, strict=True):
                done += parameter.value.nbytes
                progress(done / total)
            for each in self.checkpoint.state_dicts:
                each.close()


def write_blocks(matrix: Matrix, group: int, blocks: Iterable[Tensor | QuantizedRows]) -> None:
    """All the rows of a group."""
    row = 0
    for block in blocks:
        matrix.write(group, row, block)
        row += len(block)


def read_biases(parts: Sequence[Weight], biases: Sequence[Weight | None], dtype: torch.dtype) -> Tensor:
    """For the rows of ``parts``, end to end, from the bias of each one's module. Those without any get zeros."""
    read = [
        bias.narrow(columns=part.rows).read()[0] if bias else torch.zeros(len(part.rows))
        for part, bias in zip(parts, biases, strict=True)
    ]
    return torch.cat([each.to(dtype) for each in read])


@contextmanager
def _loading_map(device: torch.device) -> Iterator[Callable[..., Iterator[None]]]:
    """A ``map`` for loading. A card is bound to one thread, so only the CPU's may use others."""
    if device.type != "cpu":
        yield map
        return
    # Blocks are too small to share among threads, so each thread loads whole parameters.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(min(threads, LOADERS)) as pool:
            yield pool.map
    finally:
        torch.set_num_threads(threads)
        return_freed_memory()
