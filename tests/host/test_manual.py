"""The manual's samples that no other test runs. An excerpt is set in a kernel that gives it its names."""

import re
from pathlib import Path

import pytest
import torch

import pytile
from tests.frontend.snippets import execute, indented, manual_examples, manual_samples


def sample(page, words):
    (found,) = (it for it in manual_samples(f"docs/{page}.md") if words in it)
    return found


def run_excerpt(excerpt, before, after, blocks=1, threads=32, target="sm_90a", **names):
    """Gives the 64 x 64 inputs `A`, and the outputs `Y`, which start as zeros."""
    head = f"""
        @T.prim_func
        def main(A: T.Tensor((64, 64), "float32"), Y: T.Tensor((64, 64), "float32")):
            with T.Kernel({blocks}, threads={threads}) as block:
    """
    source = indented(head, 0) + "".join(indented(part, 2) for part in (before, excerpt, after))
    a, y = torch.randint(-4, 5, (64, 64)).float(), torch.zeros(64, 64)
    pytile.compile(execute(source, **names)["main"], target=target)(a, y)
    return a, y


@pytest.fixture(scope="module")
def readme():
    return manual_examples("README.md")


def assert_matmul(c, a, b):
    torch.testing.assert_close(c.cpu().float(), a.float() @ b.float(), atol=0.05, rtol=0.002)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}


def test_every_link_leads_somewhere():
    root = Path(__file__).parents[2]
    for page in (*root.glob("*.md"), *root.glob("docs/*.md"), *root.glob("examples/*/*.md")):
        prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text(encoding="utf-8"))
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            linked = page.parent / path if path else page
            assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{page.name}: {path}#{anchor}"


def test_the_first_kernel(readme):
    a, b = readme["a"], readme["b"]
    assert_matmul(readme["c"], a, b)
    if torch.cuda.is_available():
        assert_matmul(readme["matmul"](200, 200, 200)(a.cuda(), b.cuda()), a, b)


@pytest.mark.parametrize("amd", ["gfx942"], indirect=True)
def test_the_first_kernel_on_amd(readme, amd):
    a, b, c = readme["a"], readme["b"], torch.full((200, 200), torch.nan).half()
    execute(sample("amd", amd.target), pytile=pytile, main=readme["matmul"].get_tir(200, 200, 200), a=a, b=b, c=c)
    assert_matmul(c, a, b)


def test_whole_functions():
    assert manual_examples("docs/running.md")["y"].tolist() == [2] * 1000
    names, x = execute(sample("language", "def normalise") + sample("language", "def scale")), torch.rand(9, 64).half()
    torch.testing.assert_close(names["normalise"](9, 64, 4)(x), x / x.sum(1, keepdim=True), atol=1e-4, rtol=2e-3)
    assert torch.equal(names["scale"](x[0].float(), 3.0), x[0].float() * 3)


def test_a_variable():
    excerpt = sample("language", "one for each thread")
    a, y = run_excerpt(excerpt, "n, A = 64, A[5, :]", "Y[0, 0] = total")
    assert y[0, 0] == a[5].sum()


def test_a_tile_scheduler():
    before = "def work_on(m, n):\n    Y[m, n] += 1"
    _, y = run_excerpt(sample("language", "PersistentTileScheduler"), before, "pass", blocks=6, threads=1, M=300, N=200)
    assert (y[:3, :2] == 1).all() and y.sum() == 6


def test_copies():
    a, y = run_excerpt(sample("language", "a row into a column"), "pass", "T.copy(tile, Y[48, 32])")
    assert torch.equal(y[48:, 32:], a[8:24, 32:]) and torch.equal(y[:32, 5], a[8, 32:])


def test_a_fragment_with_a_layout():
    after = "for i, j in T.Parallel(32, 4):\n    x[i, j] = T.get_thread_binding()\nT.copy(x, Y[0, 0])"
    _, y = run_excerpt(sample("intrinsics", "thread i holds row i"), "pass", after)
    assert y[:32, :4].tolist() == [[i] * 4 for i in range(32)]


def test_a_reshaped_fragment():
    excerpt = sample("storage", "T.reshape").replace("heads = ", "T.copy(A, scores)\nheads = ")
    a, y = run_excerpt(excerpt, 'total = T.alloc_fragment((64, 4), "float32")', "T.copy(total, Y[:, :4])")
    assert torch.equal(y[:, :4], a.view(64, 4, 16).sum(2))


def test_narrow_integers():
    before = 'a, b = T.alloc_var("uint8", 200), T.alloc_var("uint8", 100)'
    _, y = run_excerpt(sample("storage", "uint8"), before, "Y[0, 0], Y[0, 1] = mean, total")
    assert y[0, :2].tolist() == [150, 44]


def test_a_table_of_pointers():
    excerpt = sample("storage", "T.make_tensor").replace(
        "as group:", 'as group:\n        tile = T.alloc_shared((8, 64), "float16")'
    )
    main = execute(excerpt + "        T.fill(tile, 7)\n        T.copy(tile, A[0, 0])\n", groups=2)["main"]
    tensors = [torch.zeros(8, 64).half() for _ in range(2)]
    pytile.compile(main)(torch.tensor([it.data_ptr() for it in tensors]), 5)
    assert all((it[:5] == 7).all() and not it[5:].any() for it in tensors)


def test_a_reduction_across_threads():
    before = (
        'part, total = T.alloc_local(1, "float32"), T.alloc_local(1, "float32")\npart[0] = A[0, T.get_thread_binding()]'
    )
    a, y = run_excerpt(sample("intrinsics", "comm_reducer"), before, "Y[0, 0] = total[0]", threads=64)
    assert y[0, 0] == a[0].sum()


def test_a_reducer():
    a, y = run_excerpt(
        sample("intrinsics", "alloc_reducer"), "a, x = A, A[1, :]", "T.copy(total, Y[0, :])", rows=64, columns=64
    )
    assert torch.equal(y[0], a @ a[1])


def test_imported_code():
    before = 'values, x = T.alloc_local(8, "float16"), A[1, 0]\nT.copy(A[0, :8], values)'
    a, y = run_excerpt(
        sample("intrinsics", "import_source"), before, "T.copy(values, Y[0, :8])\nY[1, 0] = y", threads=1
    )
    torch.testing.assert_close((y[0, :8], y[1, 0]), (2 * a[0, :8], a[1, 0].exp()))


def test_two_thread_ranges():
    before = """
        a, (b, c) = T.alloc_shared((64, 64), "float32"), (T.alloc_shared((64, 64), "float16") for _ in range(2))
        acc, row = T.alloc_fragment((64, 64), "float32"), 0
        T.copy(A, b)
        T.copy(A, c)
        with T.ws(1):
            T.clear(acc)
    """
    a, y = run_excerpt(sample("explicit", "tx < 128"), before, "with T.ws(1):\n    T.copy(acc, Y)", threads=256)
    assert torch.equal(y, a @ a)


@pytest.mark.parametrize("amd", ["gfx942"], indirect=True)
def test_one_mfma(amd):
    allocation, call = sample("amd", "tvm_mfma").splitlines()
    before = f"{allocation}\nT.fill(a, 2)\nT.fill(b, 3)\nT.fill(c, 1)"
    _, y = run_excerpt(call, before, "T.copy(c, Y[T.get_thread_binding(), :4])", threads=64, target=amd.target)
    assert (y[:, :4] == 2 * 3 * 16 + 1).all()


def test_the_guide():
    names = manual_examples("docs/guide.md")
    assert names["kernel"].config.keys() >= {"bm", "bn", "bk", "stages", "threads"}
