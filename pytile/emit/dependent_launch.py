"""Programmatic dependent launch between a function's kernels: each is launched while the one before it ends."""

from pytile.analysis.dependence import Dependences, waits_for_other_blocks, writes_anywhere
from pytile.ir.effects import written
from pytile.ir.expressions import Buffer
from pytile.ir.function import Kernel
from pytile.passes.place import Setting


def may_start_early(previous: Kernel, kernel: Kernel, setting: Setting) -> bool:
    """If the previous grid were empty, the kernel would follow one of which nothing is known."""
    both, facts = (*previous.body, *kernel.body), setting.facts.assuming(kernel.has_blocks)
    return (
        setting.target.has_tma
        and setting.options.dependent_launch
        and all(facts.bounds(facts.simplify(extent)).low >= 1 for extent in previous.grid)
        and not (writes_anywhere(*both) or waits_for_other_blocks(*both))
    )


def handed_over(previous: Kernel, kernel: Kernel, setting: Setting) -> set[Buffer]:
    """The tensors that the kernel may use only after its wait. `__restrict__` would let an access move above it."""
    before, after = (Dependences(it, setting.may_overlap) for it in (previous, kernel))
    overwritten = (after.tensors - after.read_only) & before.with_aliases(before.tensors)
    return before.with_aliases(written(*previous.body)) | overwritten
