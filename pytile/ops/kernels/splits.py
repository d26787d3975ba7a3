"""Split-KV, as in Flash-Decoding: blocks attend to parts of a long row of keys, and a second kernel merges them."""

from typing import Any

import pytile.language as T
from pytile.ops.kernels.online_softmax import INITIAL_MAX, INV_SUM, MASKED, ROW_MAX, OnlineSoftmax
from pytile.runtime.devices import choose_target

MAX_SPLITS = 128
_SECTOR = 8  # elements
_AT_ONCE = 16  # parts whose loads are in flight together


def wait_for_previous_kernel() -> None:
    """Programmatic dependent launch, where the GPU has it: this kernel may start early, and waits here."""
    if choose_target().has_tma:
        T.pdl_sync()


def sum_of_part(max_gap: Any, inv_sum: Any, scale: Any) -> Any:
    """The sum of a split's weights relative to the whole row's maximum. `max_gap` is its own maximum minus that."""
    return T.if_then_else(inv_sum == 0, 0.0, T.exp(max_gap * scale) / inv_sum)


class Splits:
    """Make it before the kernel, and `merge` after. `Out` is (rows, dim), and `count` may be dynamic.

    With one split the kernel writes the outputs itself, and nothing more is launched. `Lse` is (rows,), and `Norms` is
    (rows, 2), for `OnlineSoftmax.store_norm`. Either may be None.
    """

    @T.macro
    def __init__(self, count: Any, Out: Any, Lse: Any, Norms: Any = None) -> None:
        rows, dim = Out.shape
        merged_rows = rows * T.min(count - 1, 1)
        Workspace = T.alloc_global((merged_rows, count, _SECTOR + dim), "float32")  # a second costs the host 2 us
        self.count, self.Out, self.Lse, self.Norms = count, Out, Lse, Norms
        self.PartNorms, self.Parts = Workspace[:, :, :2], Workspace[:, :, _SECTOR:]

    def share(self, split: Any, steps: Any) -> tuple[Any, Any]:
        """The range of steps that one split takes. It may be empty."""
        each = T.ceildiv(steps, self.count)
        return split * each, T.min((split + 1) * each, steps)

    @T.macro
    def store(self, split: Any, acc: Any, softmax: OnlineSoftmax, rows: Any, row_of: Any) -> None:
        """Takes the first `rows` of a normalised `acc`, whose row `i` is row `row_of(i)` of the outputs."""
        for i, j in T.Parallel(*acc.shape):
            if i < rows:
                if self.count == 1:
                    self.Out[row_of(i), j] = acc[i, j]
                else:
                    self.Parts[row_of(i), split, j] = acc[i, j]
        self.store_lse(split, softmax, rows, row_of)

    @T.macro
    def store_through(self, split: Any, acc: Any, staging: Any, rows: Any, row_of: Any) -> None:
        """For warps that hold `acc` but not the softmax. Going through the `staging` tile vectorizes the stores."""
        if self.count == 1:
            T.copy(acc, staging)
            T.sync_threads()
            for i, j in T.Parallel(*acc.shape):
                if i < rows:
                    self.Out[row_of(i), j] = staging[i, j]
        else:
            for i, j in T.Parallel(*acc.shape):
                if i < rows:
                    self.Parts[row_of(i), split, j] = acc[i, j]

    @T.macro
    def store_lse(self, split: Any, softmax: OnlineSoftmax, rows: Any, row_of: Any) -> None:
        for i in T.Parallel(softmax.rows):
            if i < rows:
                if self.count == 1:
                    if self.Lse is not None:
                        self.Lse[row_of(i)] = softmax.lse[i]
                    if self.Norms is not None:
                        softmax.store_norm(self.Norms, (row_of(i),), i)
                else:
                    softmax.store_norm(self.PartNorms, (row_of(i), split), i)

    @T.macro
    def merge(self, scale: Any) -> None:
        """Each part counts by its share of the row's whole sum."""
        rows, _, dim = self.Parts.shape
        with T.Kernel(rows, threads=128) as row:
            weights = T.alloc_fragment((MAX_SPLITS,), "float32")
            inv_sums = T.alloc_fragment((MAX_SPLITS,), "float32")
            shares = T.alloc_shared((MAX_SPLITS,), "float32")
            row_max = T.alloc_fragment((1,), "float32")
            acc = T.alloc_fragment((dim,), "float32")

            wait_for_previous_kernel()
            for split in T.Parallel(MAX_SPLITS):
                weights[split] = self.PartNorms[row, split, ROW_MAX] if split < self.count else MASKED
                inv_sums[split] = self.PartNorms[row, split, INV_SUM] if split < self.count else 0.0
            T.fill(row_max, INITIAL_MAX)
            T.reduce_max(weights, row_max, clear=False)
            weights[:] = sum_of_part(weights - row_max, inv_sums, scale)
            total = T.reduce_sum(weights)
            shares[:] = T.where(total == 0, 0.0, weights / total)

            T.clear(acc)
            for first in T.serial(0, T.min(self.count, MAX_SPLITS), _AT_ONCE):
                for j in T.Parallel(dim):
                    for split in T.unroll(_AT_ONCE):
                        acc[j] += shares[first + split] * self.Parts[row, first + split, j]
            T.copy(acc, self.Out[row, :])
            for _ in T.Parallel(1):
                if self.Lse is not None:
                    self.Lse[row] = row_max[0] * scale + T.log(total[0])
                if self.Norms is not None:
                    self.Norms[row, ROW_MAX] = row_max[0]
                    self.Norms[row, INV_SUM] = 0.0 if total[0] == 0 else 1 / total[0]
