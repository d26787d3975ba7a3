"""Pipelined loads of an image's patch matrix."""

from .. import tiles
from ..draft import Counter, Draft
from ..storage import HALVES, allocate_whole, keep


def convolution(draft: Draft) -> None:
    dtype, rows, columns = draft.pick(*HALVES), draft.pick(16, 64, 64), draft.pick(16, 32, 32, 64, 128)
    kernel, stride, dilation = draft.pick(1, 2, 3, 3), draft.pick(1, 1, 2, 3, 9), draft.pick(1, 1, 2, 3)
    pad = draft.pick(0, 1, 1, 2, 4)
    least = max(1, dilation * (kernel - 1) + 1 - 2 * pad)
    sides = [draft.rng.randint(1, 4), *(least + draft.rng.randrange(9) for _ in "yx")]
    channels = draft.pick(8, 24, 48) if draft.odd() else draft.pick(columns, 64)
    shape = ", ".join(draft.size(side) if draft.odd() else str(side) for side in (*sides, channels))
    draft.params.append(f"{(image := draft.name('in'))}: T.Tensor(({shape}), {dtype!r})")
    tile = allocate_whole(draft, (rows, columns), dtype, "shared")
    total = allocate_whole(draft, (rows, 16), "float32", "fragment", is_accumulator=True)
    draft.write(f"T.clear({total})")
    step = Counter(draft.name("k"), draft.pick(2, 3, 5))
    with draft.block(f"for {step.name} in T.Pipelined({step.extent}, num_stages={draft.pick(1, 2, 2, 3)})"):
        draft.scope.counters.append(step)
        row = f"{draft.pick(*draft.grid).name} - {int(draft.odd())}"
        column = f"{step.name} * {draft.pick(1, 1, 2)} + {draft.pick(0, 0, 3)}"
        draft.write(f"T.im2col({image}, {tile}, {row}, {column}, {kernel}, {stride}, {dilation}, {pad})")
        draft.write(f"T.gemm({tile}, {tiles.new_tile(draft, (columns, 16), dtype, 'shared')}, {total})")
    tiles.store(draft, keep(draft, total))
