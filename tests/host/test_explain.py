"""`pytile explain`, and the other forms of `pytile emit`."""

import re
import sys
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

import pytile
import pytile.language as T
from pytile.cli import app
from pytile.explain.explanation import explain, ir_by_pass
from pytile.explain.page import corner
from pytile.runtime import toolchains
from pytile.targets import TARGETS
from pytile.targets.occupancy import resident_blocks


def matmul(K=256, bm=128, threads=128, stages=3, stops=False):
    @T.prim_func
    def main(A: T.Tensor((256, K), "float16"), B: T.Tensor((K, 128), "float16"), C: T.Tensor((256, 128), "float16")):
        with T.Kernel(256 // bm, threads=threads) as row:
            a, b = T.alloc_shared((bm, 32), "float16"), T.alloc_shared((32, 128), "float16")
            acc = T.alloc_fragment((bm, 128), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=stages):
                if stops and A[0, k] == 0:
                    break
                T.copy(A[row * bm, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[row * bm, 0])

    return main


def findings(function, target="sm_90a", **settings):
    (found,) = explain("main", pytile.JITKernel(function, target=target, **settings)).kernels
    return found


def notes(found, code):
    (line,) = (it for it in found.lines if code in it.text)
    return "\n".join(note.text for note in line.notes)


@pytest.mark.parametrize(
    ("target", "copy", "gemm"),
    [
        ("sm_80", "16-byte cp.async from A to a", "mma.sync 16 x 8 x 16, float16 by float16 into float32"),
        ("sm_90a", "TMA load, in boxes of 128 x 32", "WGMMA 64 x 128 x 16"),
        ("sm_100a", "TMA load", "tcgen05 128 x 128 x 16"),
        ("gfx942", "16-byte loads from A", "MFMA 16 x 16 x 16"),
    ],
)
def test_the_instruction_of_each_line(target, copy, gemm):
    found = findings(matmul(), target)
    assert copy in notes(found, "T.copy(A") and gemm in notes(found, "T.gemm")
    marked = [line for line in found.lines if "T.copy(A" in line.text or "T.gemm" in line.text]
    assert all(note.kind == "became" for line in marked for note in line.notes)


@pytest.mark.parametrize(
    ("target", "changes", "code", "cause"),
    [
        ("sm_90a", {"K": 250}, "T.copy(A", "no TMA: the strides of A must provably be multiples of 16"),
        ("sm_90a", {"K": 250}, "T.Kernel", "no persistent blocks: every tile gets an SM at once"),
        ("sm_80", {"K": 251}, "T.copy(A", "no 16-byte accesses: the rows of A do not provably start on 16 bytes"),
        ("sm_90a", {"stages": 0}, "T.copy(B", "no TMA: only a producer loads by TMA"),
        ("sm_90a", {"bm": 32}, "T.gemm", "no WGMMA: M = 32 is not a multiple of 64"),
        ("sm_90a", {"bm": 32, "threads": 64}, "T.Kernel", "no warp specialization: 64 threads are not"),
        ("sm_100a", {"bm": 32}, "T.gemm", "no tcgen05: M = 32 is not a multiple of 64"),
        ("sm_80", {"stops": True}, "T.copy(A", "no prefetch: the break at line"),
        ("sm_80", {"bm": 8}, "T.gemm", "does not use the tensor cores: M = 8"),
    ],
)
@pytest.mark.filterwarnings("ignore::pytile.PerformanceWarning")
def test_the_condition_that_failed(target, changes, code, cause):
    assert cause in notes(findings(matmul(**changes), target), code)


@pytest.mark.filterwarnings("ignore::pytile.PerformanceWarning")
def test_a_scalar_load_is_not_said_to_miss_a_vector():
    found = findings(matmul(K=251, stops=True), "sm_80")
    assert notes(found, "if stops") == "2-byte loads from A" and "no 16-byte" in notes(found, "T.copy(A")


@pytest.mark.parametrize(
    ("dtype", "width", "ways"),
    # A swizzle spreads the rows of 32 elements over 8 chunks. The others stay row-major.
    [("float32", 32, 4), ("float16", 32, 4), ("float32", 33, 1), ("float32", 34, 2), ("float16", 34, 1)],
)
def test_bank_conflicts_down_a_column(dtype, width, ways):
    @T.prim_func
    def main(X: T.Tensor((32, width), dtype), Y: T.Tensor((32,), dtype)):
        with T.Kernel(1, threads=32):
            tile, lane = T.alloc_shared((32, width), dtype), T.get_thread_binding()
            T.copy(X, tile)
            Y[lane] = tile[lane, 3]
            Y[lane] += tile[5, 0]

    found = findings(main)
    assert re.findall(r"(\d+)-way bank conflicts on tile", notes(found, "tile[lane, 3]")) == [str(ways)] * (ways > 1)
    assert "conflicts" not in notes(found, "tile[5, 0]")


def test_the_summary_and_the_plan():
    found = findings(matmul(), pass_configs={"pytile.disable_deeper_rings": True})
    assert "warp specialization" in found.summary["Schedule"] and "extra stages" not in found.summary["Schedule"]
    assert {it.buffer.name: it.buffer.bytes for it in found.tiles}.items() >= {("a", 24576), ("b", 24576)}
    assert "no spills" in found.summary["Registers"]


@pytest.mark.parametrize(
    ("threads", "shared_bytes", "registers", "count"),
    [(128, 0, 32, 16), (128, 0, 33, 12), (32, 0, 16, 32), (160, 0, 168, 2), (128, 76800, 32, 3), (128, 76801, 32, 2)],
)
def test_occupancy_of_an_h100(threads, shared_bytes, registers, count):
    assert min(resident_blocks(TARGETS["sm_90a"], threads, shared_bytes, registers).values()) == count


def test_an_accumulators_picture_is_the_ptx_manuals():
    (layout,) = findings(matmul(bm=64), "sm_90a").layouts.values()
    for row, holders in enumerate(corner(layout)):
        lanes = [row // 16 * 32 + row % 8 * 4 + column // 2 % 4 for column in range(32)]
        registers = [column // 8 * 4 + row // 8 % 2 * 2 + column % 2 for column in range(32)]
        assert holders == list(zip(lanes, registers, strict=True))
    assert row == 23


def test_it_needs_no_device_compiler(monkeypatch):
    monkeypatch.setattr(toolchains, "find_device_compiler", lambda _: None)
    summary = findings(matmul()).summary
    assert summary["Registers"].startswith("about 160 ") and "no device compiler" in summary["Registers"]
    assert "on each SM" in summary["Occupancy"] and "; 17 MFLOP;" in summary["Estimate"]


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "gfx942"])
def test_the_ir_after_each_pass_that_changed_it(target):
    text = ir_by_pass(pytile.compile(matmul(), target=target))
    passes = re.findall(r"^# After (\w+)", text, re.MULTILINE)
    assert passes[0] == "tracing" and "plan_gemms" in passes and "check_target" not in passes
    assert "Copy(src=B[k * 32:(k * 32) + 32, 0:128], dst=b)" in text
    assert not re.search(r"\b(Var|Const|Buffer|Binary)\(", text)


SOURCE = """import pytile.language as T

@T.prim_func
def größe(X: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(64):
            X[i] = X[i] * 3  # </div><script>alert(1)</script> [bold]&amp;
        T.print(X[0], msg='"><img src=x>')
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    file = tmp_path / 'my "<b>" kernels.py'
    file.write_text(SOURCE, encoding="utf-8")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command, *options, charset="utf-8"):
        return CliRunner(charset).invoke(app, [command, str(file), *options], catch_exceptions=False)

    return run


def test_the_authors_text_stays_text(run, tmp_path):
    line = SOURCE.splitlines()[6].strip()
    assert line in run("explain").stdout
    assert "größe".encode() in run("explain", charset="ascii").stdout_bytes
    assert run("explain", "--html", str(tmp_path / "page.html")).exit_code == 0
    page, tags, texts = HTMLParser(), [], []
    page.handle_starttag, page.handle_data = lambda tag, attributes: tags.append((tag, dict(attributes))), texts.append
    page.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "".join(texts).count(line) == 2  # in Python, and quoted in C++
    assert [tag for tag, _ in tags if tag in ("script", "img", "b")] == ["script"]
    assert not any(attributes.keys() & {"src", "href"} for _, attributes in tags)


@pytest.mark.parametrize(("form", "mark"), [("ir", "# After tracing"), ("ptx", "mul.f32"), ("sass", "FMUL")])
@pytest.mark.parametrize("with_nvcc", [True, False])
def test_the_forms_of_emit(run, form, mark, with_nvcc, monkeypatch):
    if not with_nvcc:
        monkeypatch.setattr(toolchains, "find_nvcc", lambda: None)
    text = run("emit", "--as", form, "--target", "sm_90a").stdout
    assert mark in text and "\0" not in text


def test_amd_has_machine_code_and_no_ptx(run, amd):
    assert "s_endpgm" in run("emit", "--as", "sass", "--target", amd.target).stdout
    assert "has no PTX" in run("emit", "--as", "ptx", "--target", amd.target).stderr


def test_a_terminal_gets_the_same_text_in_colour(run, monkeypatch):
    plain = run("emit").stdout
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = run("emit").stdout
    assert "\x1b[" in coloured and re.sub(r"\x1b\[[\d;]*m", "", coloured).strip() == plain.strip()
