"""How pytile spells what Triton, torch and NumPy call otherwise. Each is a function of theirs, or a method."""

_SPELLINGS = {
    "dot matmul mm addmm": "T.gemm(a, b, acc), which adds `a @ b` to the fragment `acc`",
    "dot_scaled": "T.gemm_blockscaled",
    "load": "a slice, as in `tile[:] = X[r : r + rows, :]`, or T.copy(X[r, 0], tile). Out of bounds, a load gives 0",
    "store": "a slice, as in `Y[r : r + rows, :] = tile`, or T.copy(tile, Y[r, 0]). Out of bounds, a store is skipped",
    "make_block_ptr make_tensor_descriptor advance": "T.copy(X[r, c], tile), which uses TMA where it can",
    "program_id": "`with T.Kernel(nx, ny) as (bx, by):`, or T.get_block_binding(axis)",
    "num_programs": "T.get_block_extent(axis)",
    "constexpr": "a plain Python argument of the function under @pytile.jit",
    "zeros zeros_like zero_": "`tile = T.alloc_fragment(shape, dtype)`, and T.clear(tile)",
    "full full_like ones ones_like fill_": "`tile = T.alloc_fragment(shape, dtype)`, and T.fill(tile, value)",
    "empty_like": "T.alloc_fragment(tile.shape, tile.dtype)",
    "sum": "T.reduce_sum(tile, dim=axis)",
    "mean": "`T.reduce_sum(tile, dim=axis) / tile.shape[axis]`",
    "max amax": "T.reduce_max(tile, dim=axis)",
    "min amin": "T.reduce_min(tile, dim=axis)",
    "xor_sum": "T.reduce_bitxor(tile, out, dim=axis)",
    "argmax": "T.reduce_argmax",
    "argmin": "T.reduce_argmin",
    "argsort": "T.sort",
    "any": "T.any_of(tile)",
    "all": "T.all_of(tile)",
    "associative_scan": "T.cumsum or T.cummax",
    "softmax": "`e = T.exp(x - T.reduce_max(x)[:, None])`, and `e / T.reduce_sum(e)[:, None]`",
    "maximum fmax clamp_min": "T.max(a, b)",
    "minimum fmin clamp_max": "T.min(a, b)",
    "clip": "T.clamp(x, low, high)",
    "relu": "T.max(x, 0)",
    "silu": "`x * T.sigmoid(x)`",
    "square": "`x * x`",
    "masked_fill masked_fill_": "T.where(mask, value, tile)",
    "tril triu": "T.where(T.arange(columns)[None, :] <= T.arange(rows)[:, None], tile, 0), or `>=`",
    "logical_and logical_or logical_not": "`&`, `|` and `~`",
    "trans permute t mT": "`tile.T`, T.transpose(src, dst), or T.gemm's `transpose_A` and `transpose_B`",
    "expand_dims unsqueeze broadcast_to expand": "`tile[:, None]` or `tile[None, :]`, which operators broadcast",
    "squeeze": "an index, as in `tile[:, 0]`",
    "flatten ravel": "T.reshape(tile, shape)",
    "to type float half bfloat16 int long": "`x.astype(dtype)`",
    "bitcast": "T.reinterpret(x, dtype)",
    "clone": "a name for `+tile`, which keeps its values",
    "copy_": "`tile[:] = value`",
    "size numel ndim dim": "`tile.shape`",
    "item": "an element, as in `tile[0]`",
    "range": "`range`, or T.Pipelined(count, num_stages=n)",
    "debug_barrier": "T.sync_threads()",
    "device_print": "T.print",
    "static_assert": "`assert`",
    "multiple_of": "T.assume(x % n == 0)",
    "rand": "T.rng_rand_float",
    "inf": "T.infinity(dtype)",
}
SPELLINGS = {name: spelling for names, spelling in _SPELLINGS.items() for name in names.split()}

# By the TypeError that Python raises for a call in their manner.
CALLS = {
    r"keyword argument 'axis'|^(max|min)\(\) missing 1": (
        "pytile calls an axis `dim`, as in T.reduce_max(tile, dim=1); T.max and T.min compare two operands"
    ),
    r"keyword argument 'keepdims?'": "put the axis back with None, as in `T.reduce_max(tile, dim=1)[:, None]`",
    r"^transpose\(\) (missing 1|takes)": "the view is `tile.T`, and T.transpose(src, dst) copies",
    r"support ufuncs|(Tensor, not|invalid combination of arguments - got .*)\W(Array|Evaluated|TileExpression)": (
        "torch and NumPy cannot compute with a kernel's values: use the T function, such as T.exp or T.where"
    ),
}
