"""Whole-tile expressions mean what they do in torch, and compile to the loops that they stand for."""

import re

import pytest
import torch

import pytile
import pytile.language as T
from pytile.errors import CompileError
from pytile.language.frontend.foreign_names import SPELLINGS
from tests.frontend.snippets import execute, indented, manual_samples

HEAD = """\
@T.prim_func
def main(A: T.Tensor((32, 32), "float32"), I: T.Tensor((32, 32), "int32"), Y: T.Tensor(({outputs}, 32, 32), "float32")):
    with T.Kernel(1, threads={threads}):
        tx = T.get_thread_binding()
        x, s = T.alloc_fragment((32, 32), "float32"), T.alloc_shared((32, 32), "float32")
        n, v = T.alloc_fragment((32, 32), "int32"), T.alloc_fragment((32,), "float32")
        x[:], s[...], n[:, :], v[:] = A, A.T, I, A[3, :]
"""


def traced(body, outputs=1, threads=32, head=HEAD, **names):
    return execute(head.format(outputs=outputs, threads=threads) + indented(body, 2), **names)["main"]


def run(body, outputs=1, arch=None, **options):
    """Gives the inputs and the outputs, which start as NaN."""
    a, i, y = torch.randn(32, 32), torch.randint(1, 9, (32, 32)).int(), torch.full((outputs, 32, 32), torch.nan)
    main = traced(body, outputs, **options)
    arch.run(main, a, i, y) if arch else pytile.compile(main, target="sm_80")(a, i, y)
    return a, i, y


def check(expressions, arch=None):
    """Each is a text that torch reads too, or a pair of texts."""
    pairs = [(it, it.replace("T.", "torch.")) if isinstance(it, str) else it for it in expressions]
    a, i, y = run("\n".join(f"Y[{at}, ...] = {ours}" for at, (ours, _) in enumerate(pairs)), len(pairs), arch)
    names = {"torch": torch, "A": a, "x": a, "s": a.T, "n": i, "v": a[3]}
    for found, (ours, theirs) in zip(y, pairs, strict=True):
        wanted = eval(theirs, names).float().broadcast_to(32, 32)
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5, msg=lambda it, ours=ours: f"{ours}: {it}")


def test_operators_and_broadcasting(arch):
    check(
        [
            *(
                "x * 2 - s / 3",
                "1 - x ** 2",
                "2 ** x",
                "-x + abs(s)",
                "x * v",
                "x - v[:, None]",
                "v[None] * v[:, None]",
            ),
            *(
                "x[:, 0:1] + s[2:3]",
                "A[..., 5, None] * x[0, 0]",
                "(x + s).T",
                "(x * s)[4, :] + (x * s)[1, 2]",
                "(x * v)[:, 7:8]",
            ),
            *("n // 3 + n % 3", "9 // n + (1 << n) + (n >> 1)", "(n & 3 | 8) ^ ~n", "(x < s) | ~(n != 2) & (0 >= x)"),
            *("x == s", "x != x.T", "T.where(n > 4, x, v)", "T.arange(32)[:, None] * 32 + T.arange(5, 37)"),
        ],
        arch,
    )


def test_functions_and_casts():
    unary = "exp exp2 expm1 sin cos atan sinh cosh tanh asinh sigmoid erf abs floor ceil trunc round isnan isfinite"
    positive, binary = "log log2 log10 log1p sqrt rsqrt", "atan2 fmod copysign hypot nextafter"
    check(
        [
            *(f"T.{name}(x)" for name in unary.split()),
            *(f"T.{name}(abs(x))" for name in positive.split()),
            *(f"T.{name}(x, v)" for name in binary.split()),
            *("T.clamp(x, -1, 0.5)", "T.pow(x, 3)", "T.ldexp(x, n)", "T.bitwise_xor(n, 5)"),
            ("T.max(x, v) + T.min(0, s) + max(x, 0)", "x.maximum(v) + s.clamp(max=0) + x.relu()"),
            ("T.fma(x, 2, v) + T.ieee_mul(x, s) + T.__exp(x)", "x * 2 + v + x * s + x.exp()"),
            ("T.if_then_else(T.Not(x > 0), 1, T.ceildiv(n, 2))", "torch.where(x > 0, (n + 1) // 2, 1)"),
            ("T.cast(x * 9, 'int32') + T.float16(x)", "(x * 9).int() + x.half()"),
            ("x.astype('bfloat16').to(T.float32) - x", "x.bfloat16().float() - x"),
            ("T.reinterpret(x, 'int32') & 255", "x.view(torch.int32) & 255"),
            ("x - T.reduce_max(x * s, dim=0)", "x - (x * s).amax(0)"),
            ("T.reduce_sum(x > 0)[:, None] + T.reduce_min(v)", "(x > 0).sum(1)[:, None] + v.min()"),
        ]
    )


@pytest.mark.parametrize("tile", ["x", "s", "Y[0, :, :]"])
def test_the_right_side_is_read_first(tile):
    steps = ["t[:] = t - t[:, 0:1]", "t[1:] = t[:-1]", "t[:, :-3] += t[:, 3:]", "t[:] = t.T * 2", "t -= t[5, 5]"]
    steps += ["t[:16] = t[16:] + 1", "t[:, 2] = t[2, :]", "t /= 4", "t[3:4, 4:9] = 7", "t **= 2"]
    a, _, y = run("\n".join([f"t = {tile}", "t[:] = A", *steps, "Y[0, :] = t"]))
    exec("\n".join(steps), {"t": a.numpy()})
    torch.testing.assert_close(y[0], a)


def test_a_name_keeps_its_values_and_a_view_does_not():
    body = """
        def bumped(tile):
            x[:] += 1
            return tile
        doubled, column, rows = x * 2, v[:, None], T.arange(32)[:, None] + n[0, 0]
        same = x == s
        for k in range(3):
            x += doubled
            n[:] = 0
        v *= 3
        Y[0, :], Y[1, :] = x + same, column + rows
        Y[2, :] = bumped(x * 1)
        x[:], s[:] = s * 1, x + 0
        x = x * 2
        Y[3, :] = x - s
    """
    a, i, y = run(body, 4)
    rows = torch.arange(32)[:, None] + i[0, 0]
    wanted = [7 * a + (a == a.T), (3 * a[3, :, None] + rows).expand(32, 32), 7 * a, 2 * a.T - 7 * a - 1]
    torch.testing.assert_close(y, torch.stack(wanted))


def test_as_operands_of_tile_operations():
    body = """
        T.copy(x * 2, Y[0, 0, 0])
        T.clear(Y[1, :, :])
        T.atomic_add(Y[1, :, :], x * v)
        T.cumsum(x + 1, s, dim=1)
        T.transpose(s * 2, Y[2, :, :])
        b = T.alloc_shared((32, 32), "float16")
        b[:] = n
        T.gemm((n - 4).to("float16"), b, x, clear_accum=True)
        Y[3, :] = x
        T.sort(-x, Y[4, :, :])
    """
    a, i, y = run(body, 5)
    product = (i - 4.0) @ i.float()
    wanted = [a * 2, a * a[3], 2 * (a + 1).cumsum(1).T, product, (-product).sort().values]
    torch.testing.assert_close(y, torch.stack(wanted))


def test_threads_that_disagree_each_do_all_of_it():
    body = """
        Y[0, tx, :] = A[tx, :] * 2 + 1
        row, own = T.alloc_var("int32", 0), T.alloc_fragment((32,), "float32")
        for k in range(2):  # only its second iteration sets the threads apart
            own[:] = A[row, :] - 1
            row = tx
        Y[1, tx, :] = own
        late = T.alloc_fragment((4,), "float32")
        late[0:4] = A[0, 0:4]
        late[1] += tx
        Y[2, tx, :] = 0
        Y[2, tx, 0:4] = late * 2
        if I[0, tx] > 4:
            Y[2, tx, 4:7] += 1
        for i in T.Parallel(32):
            Y[3, i, :] = T.where(A[i, :] > 0, s[i, :], 0) * v[i]
        mine = T.alloc_local((32,), "float32")
        mine[:] = T.exp(A[tx, :]) * tx
        Y[4, tx, :] = mine / T.reduce_sum(mine + 1)
    """
    a, i, y = run(body, 5)
    late, mine = torch.zeros(32, 32), a.exp() * torch.arange(32)[:, None]
    late[:, :4], late[:, 4:7] = 2 * a[0, :4], (i[0, :, None] > 4).float()
    late[:, 1] += 2 * torch.arange(32)
    wanted = [a * 2 + 1, a - 1, late, a.T * (a > 0) * a[3, :, None], mine / (mine + 1).sum(1, keepdim=True)]
    torch.testing.assert_close(y, torch.stack(wanted))


def test_a_scalar_from_a_shuffle_is_added_once():
    a, i, y = run("s += T.shfl_sync(I[0, tx], 3)\nY[0, :] = s")
    assert torch.equal(y[0], a.T + i[0, 3])


def test_short_slices_are_still_vectors():
    body = """
        Y[0, :] = 0
        scaled = A[0, 0:4] * A[1, 1]
        Y[0, 0, 0] = T.extract_lane(scaled, 2)
        Y[0, 1, 0:4] = T.Shuffle([T.exp(A[0, 0:4])], [3, 2, 1, 0])
        Y[0, 2, 0:4] = T.cast(T.cast(scaled, "float16x4"), "float32x4") + (A[0, 4:8] + 1)
        Y[0, 3, 0] = T.reinterpret(I[0, 0:2], "int64") >> 32
        Y[0, 4, 0:4] = I[tx * 0, 0:4] * A[1, 1] + T.Broadcast(I[0, 0], 4)
    """
    a, i, (y,) = run(body)
    scaled = a[0, :4] * a[1, 1]
    wanted = [
        scaled[2],
        a[0, :4].exp().flip(0),
        scaled.half() + a[0, 4:8] + 1,
        i[0, 1].float(),
        i[0, :4] * a[1, 1] + i[0, 0],
    ]
    torch.testing.assert_close([y[0, 0], y[1, :4], y[2, :4], y[3, 0], y[4, :4]], wanted)


@pytest.mark.parametrize("length", [4, 24])
def test_a_threads_slice_means_the_same_at_any_length(length):
    body = f"""
        row = I[tx, :{length}]
        Y[0, tx, :{length}] = row * A[tx, 0] + T.arange({length})
        for i in T.Parallel(32):
            Y[1, i, :{length}] = T.max(I[i, :{length}], 4.5) * (A[i, :{length}] * v[i] > 0)
        scaled = row * A[tx, 0]
        Y[2, tx, :{length}] = scaled[3] + T.reduce_sum(scaled) + T.reduce_max(row) + T.reduce_sum(I[0, :] * tx)
    """
    a, i, y = run(body, 3)
    row, scaled = i[:, :length], i[:, :length] * a[:, :1]
    totals = scaled[:, 3] + scaled.sum(1) + row.amax(1) + i[0].sum() * torch.arange(32)
    clamped = row.clamp(min=4.5) * (a[:, :length] * a[3, :, None] > 0)
    wanted = [scaled + torch.arange(length), clamped, totals[:, None].expand(32, length)]
    torch.testing.assert_close(y[..., :length], torch.stack(wanted))


def test_a_threads_slices_are_accessed_as_vectors():
    body = 'Y[0, tx, 0:4] = I[tx, 0:4] * A[0, 0]\nY[0, tx, 4:8] = T.cast(A[tx, 4:8] * A[0, 0], "float32x4")'
    source = "\n".join(statements(f"if tx < 64:\n{indented(body, 1)}"))
    assert sorted(re.findall(r"copy<4>\(.*?&([AIY])\[", source)) == ["A", "I", "Y", "Y"]


@pytest.mark.parametrize("width", [0, 3])
def test_negated_bounds_count_from_the_end(width):
    steps = """
        first = -I[0, 0]
        Y[0, -w:] = A[-w:]
        Y[0, :2, :-w] = 5
        Y[0, 2, -2 * w - 1 : -1] = 6
        Y[0, 3, first:] = 7
        for k in range(1, 3):
            Y[0, -4 - k, -k - 4 : -k] = (A * 2)[k, -k - 4 : -k]
    """
    halo = "Y[1, 0, 0:8] = A[0, -w : 8 - w]"
    a, i, y = run(f"w = I[0, 1] // 9 + {width}\n{indented(steps, 0)}\n{halo}", 2)
    wanted = torch.full_like(y, torch.nan)
    exec(indented(steps, 0), {"A": a, "I": i, "Y": wanted, "w": width})
    wanted[1, 0, :8] = torch.cat([torch.zeros(width), a[0, : 8 - width]])
    torch.testing.assert_close(y, wanted, equal_nan=True)


def test_a_slice_of_a_slice_may_pass_its_tensors_end():
    a, _, y = run("Y[0, 0, 0:8] = A[0, 16:][12:20]")
    assert torch.equal(y[0, 0, :8], torch.cat([a[0, 28:], torch.zeros(4)]))


def test_a_name_does_not_set_the_threads_apart():
    body = """
        scaled = A * T.shfl_sync(I[0, tx % 32], 3)
        more = scaled + 1
        s += more
        Y[0, :] = s
        own = A[0, :] * T.shfl_sync(I[tx // 32, tx % 32], 3)  # which differs between the warps
        if tx < 32:
            Y[1, 0, :] = own
        else:
            Y[1, 1, :] = own
    """
    a, i, y = run(body, 2, threads=64)
    torch.testing.assert_close([y[0], y[1, :2]], [a.T + (a * i[0, 3] + 1), a[0] * i[:2, 3:4]])


@pytest.mark.parametrize(
    "made", ["total = T.reduce_sum(v)", "total = T.alloc_fragment(1, 'float32'); total[:] = v[:1]"]
)
def test_what_one_thread_stores_in_a_shared_value_sets_none_apart(arch, made):
    body = f"""
        {made}
        is_leader = tx == 37
        if is_leader:
            total[0] += A[1, 2]
        s *= total
        x += total[0]
        Y[0, :], Y[1, :] = s, x
    """
    a, _, y = run(body, 2, arch, threads=64)
    total = a[1, 2] + (a[3].sum() if "reduce" in made else a[3, 0])
    torch.testing.assert_close(y, torch.stack([a.T * total, a + total]))


@pytest.mark.parametrize(
    "use",
    [
        "x *= gain",
        "x *= gain[0]",
        "held = gain[0] + 1; twice = held * 2; x *= twice / 2 - 1",
        "for i, j in T.Parallel(32, 32): x[i, j] *= gain[0]",
        "s[:] = gain[0]; x *= s",
    ],
)
def test_what_one_thread_alone_sets_reaches_a_tile_operation(use):
    body = f"gain = T.alloc_fragment(1, 'float32')\nif tx == 5: gain[0] = A[1, 2]\n{use}\nY[0, :] = x"
    a, _, y = run(body, threads=64)
    torch.testing.assert_close(y[0], a * a[1, 2])


def test_results_without_outputs():
    body = """
        Y[0, :] = A - T.reduce_max(A) + T.reduce_argmax(A) + T.reduce_argmin(x * 2, dim=0)[:, None]
        values, indices = T.topk(x, k=4, dim=0)
        Y[1, :4], Y[1, 4:8] = values, indices
        total = T.alloc_var("float32", 1)
        total += T.reduce_sum(A[0, :])
        Y[1, 8, 0], Y[1, 8, 1], Y[1, 8, 2] = total, A[3, T.reduce_argmax(v)], len(x[1:] * 2)
        offsets = T.arange(0, 63, 2, dtype="float32")
        offsets /= 4
        Y[1, 9, :] = offsets + T.arange(40, -54, -3) + T.reshape(x * 2, (1024,))[32:64]
    """
    a, _, y = run(body, 2)
    scalars = torch.stack([1 + a[0].sum(), a[3].max(), torch.tensor(31.0)])
    ranges = torch.arange(0, 63, 2) / 4 + torch.arange(40, -54, -3) + 2 * a[1]
    wanted = [a - a.amax(1) + a.argmax(1) + a.argmin(0)[:, None], torch.cat(a.topk(4, 0)), scalars, ranges]
    torch.testing.assert_close([y[0], y[1, :8], y[1, 8, :3], y[1, 9]], wanted)


def test_python_can_still_ask_which_buffer_it_has():
    traced("assert A and x == x and x != s and x != v and [A, v, s, x].index(x) == 3 and A not in (None, I)")
    traced("assert I and not (x == s or not I) and (A or Y) is A and (I if I else A) is I\nif I and tx < 3: pass")


def statements(body):
    head = HEAD.replace("(32, 32)", "(64, 64)").replace("32, 32)", "64, 64)").rpartition("        x[:]")[0]
    source = pytile.compile(traced(body, threads=128, head=head), target="sm_90a").get_kernel_source()
    return [line for line in source.splitlines() if not re.search("TL_LINE|//|#line", line)]


@pytest.mark.parametrize("around", ["if True:", "while at < I[0, 0]:", "if tx >= 64:"])
def test_the_code_is_that_of_the_loops(around):
    def body(*lines):
        start = f"at = T.alloc_var('int32', 0)\n{around}\n"
        return start + "".join(f"    {line}\n" for line in ("first = at", *lines, "at += 64"))

    loops = body(
        "T.copy(A[first : first + 64, :], x)",
        "T.clear(s)",
        "for i, j in T.Parallel(64, 64): x[i, j] = T.if_then_else(first + j <= i, x[i, j] * s[j, 0], 0)",
        "for i, j in T.Parallel(64, 64): Y[0, i, j] += T.exp(x[i, j])",
    )
    tiles = body(
        "x[:] = A[first : first + 64]",
        "s[:] = 0",
        "x[:] = T.where(first + T.arange(64) <= T.arange(64)[:, None], x * s[:, 0], 0)",
        "Y[0, ...] += T.exp(x)",
    )
    assert statements(tiles) == statements(loops)


def test_the_manual():
    whole, overlapping, named, by_thread = manual_samples("docs/tiles.md")
    x, bias = torch.randn(21, 48).half(), torch.randn(48)
    wanted = (x + bias).masked_fill(torch.ones(21, 48).triu(1).bool(), -torch.inf).softmax(1).half()
    torch.testing.assert_close(execute(whole)["causal_softmax"](21, 48, 8)(x, bias), wanted)
    body = (overlapping + named).replace("64", "32") + "Y[0, :], Y[1, :] = x, acc"
    a, _, y = run(body, 2)
    shifted = (a - a[:, :1])[[0, *range(31)]]
    torch.testing.assert_close(y, torch.stack([shifted + shifted.T, 7 * a]))
    a, _, y = run(by_thread, 2)
    assert torch.equal(y, torch.stack([2 * a, 2 * a]))


def _stale(tile):
    doubled = tile * 2
    tile[:] = 0
    return doubled + 1


@pytest.mark.parametrize(
    ("body", "cause", "way_out"),
    [
        ("x + v[0:8]", r"\(32, 32\) and \(8,\)", "None"),
        ("T.where(x == n[:, 0:5], 1, 0)", r"\(32, 32\) and \(32, 5\)", "None"),
        ("x[:] = Y == v[0:5].T", r"\(1, 32, 32\) and \(5,\)", "None"),
        ("v[:] = x * 2", r"\(32, 32\) cannot fill shape \(32,\)", "equal shapes"),
        ("v += x", r"\(32, 32\) cannot fill shape \(32,\)", "equal shapes"),
        ("x[:] = A[0 : I[0, 0]] * 2", "cannot fill", "equal shapes"),
        ("p = A[0 : I[0, 0]] * 2", "only at run time", "constant length"),
        ("if x: pass", "neither true nor false", "T.where"),
        ("if x > 0: pass", "neither true nor false", "T.where"),
        ("m = 0 < x < 1", "neither true nor false", "&"),
        ("m = x == s\nif m: pass", "neither true nor false", "T.where"),
        ("x[:] = stale(x)", "may have changed", "name"),
        ("held = [x * 2]\nfor k in range(2):\n    x += held[0]", "may have changed", "name"),
        ("for k in range(2):\n    x = x * 2", "next iteration", "x[:] ="),
        ("if tx < 99 + I[0, 0]:\n    p = x * 2\nx[:] = p", "has ended", "p[:] ="),
        ("v[:, None] = x", "cannot be assigned", "slice"),
        ("c = v[:, None]\nc *= 2", "cannot be assigned", "slice"),
        ("T.reduce_sum(x, v * 2)", "must be a buffer", "slice"),
        ("T.reduce_sum(x, clear=False)", "there is none", "out"),
        ("T.cumsum(x * 2)", "in place", "dst"),
        ("T.sort(x * 2)", "in place", "values"),
        ("a, b = T.sort(x)", "None", "in place"),
        ("x[:] = T.cumsum(x)", "None", "in place"),
        ("T.topk(x, 4)", "by name", "k=4"),
        ("T.topk(x, k=33)", "33 of 32", "1 to 32"),
        ("T.reduce_max(x, 1)", "second argument", "dim=1"),
        ("T.reduce_max(x, dim=(0, 1))", "one axis", "at a time"),
        ("T.reduce_max(x, keepdim=True)", "keepdim", "[:, None]"),
        ("T.transpose(x)", "dst", "tile.T"),
        ("import torch\ntorch.exp(x)", "Tensor", "T.exp"),
        ("import numpy\nnumpy.exp(x * 2)", "ufunc", "T.exp"),
        ("T.arange(0, 4, 0)", "cannot be 0", "scalar"),
        ("m = not (x == s)", "may be a mask", "~"),
        ("m = x != s or n > 0", "may be a mask", "|"),
        ("m = I and x > 0", "may be a mask", "&"),
        ("m = x if I else 0", "may be a mask", "T.where"),
        ("v[0:4] = I[0, 0:4] * 2 if tx else 0.5", "cannot skip", "T.where"),
        ("p, q = x * 2, x * 2\nif p == q: pass", "neither true nor false", "T.where"),
        ("if T.reduce_max(v) != T.reduce_min(v): pass", "neither true nor false", "one element"),
        ("p = A[tx, :] > 0\nif p: pass", "neither true nor false", "T.where"),
        ("A[0, 0:4][2:6] = 1", "outside a slice", "own start"),
        ("v[4:8][4] = 1", "outside a slice", "own start"),
        ("p = q = T.arange(32)\nq += 1\nv[:] = p", "only one name", "fragment"),
        ("p = T.arange(32)\nfor k in range(2):\n    p += 32", "no storage", "loop's variable"),
        ("p = T.arange(32)\nfor k in range(2):\n    p = p + 32", "next iteration", "loop's variable"),
        ("s[0, :] += A[tx, :]", "race", "T.atomic_add"),
        ("own = T.alloc_fragment(1, 'float32')\nown[:] = 0\nif tx < 2: own[0] = 2\ns *= own", "race", "T.atomic_add"),
        ("p = A[tx, :] * 2\nY[0, 0, 1:] += p[1:]", "race", "T.atomic_add"),
        ("k = I[0, 0]\nA[1:k] = A[: k - 1]", "overlapping", "another buffer"),
        ("x[:] = A[0]", "needs 2 indices", "X[i, :]"),
        ("x[x > 0] = 0", "no gather", "T.where"),
        ("x[0, 0] = x * 2", "scalar is needed", "slice"),
        ("x[:] = A[n, 0]", "no gather", "T.Parallel"),
        ("x[:] = T.arange(8)[4:12]", "outside", "shape"),
        ("x[:, :, :] = 0", "needs 2 indices", "..."),
        ("x[:] = n / n", "ambiguous", "//"),
        ("x + 'a'", "scalar is needed", "number"),
        ("x @ s", "does not work", "T.gemm"),
        ("float(x)", "cannot compute", "T.cast"),
        ("T.dot(x, s)", "dot", "T.gemm"),
        ("T.program_id(0)", "program_id", "T.Kernel"),
        ("(x * 2).sum()", "sum", "T.reduce_sum"),
        ("x.exp()", "exp", "T.exp"),
        ("T.max(x, axis=1)", "axis", "T.reduce_max"),
        ("w = T.alloc_var('float32', 0)\nw += x", "scalar is needed", "element"),
    ],
)
def test_mistakes(body, cause, way_out):
    with pytest.raises(CompileError) as caught:
        traced(body, stale=_stale)
    assert re.search(cause, caught.value.cause) and way_out in caught.value.hint


def test_every_suggested_name_exists():
    assert set(re.findall(r"\bT\.(\w+)", " ".join(SPELLINGS.values()))) <= set(T.__all__)
