"""The page of `explain` and `profile`, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.host.test_profiling import device, of_matmul  # noqa: F401


@pytest.fixture
def page(of_matmul, tmp_path):  # noqa: F811
    if not (chromium := shutil.which("chromium")):
        pytest.skip("install chromium")
    of_matmul.save_html(tmp_path / "page.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 1400, "height": 700})
        faults = []
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        yield page
    assert not faults


def test_it_shows_the_figures_and_a_click_finds_a_line_on_the_other_side(page, of_matmul):  # noqa: F811
    (kernel,), (python, cpp) = of_matmul.kernels, page.locator(".code").all()
    expect(page.locator("dl")).to_contain_text("TFLOP/s")
    gemm = python.locator(".line", has_text="T.gemm(a, b, acc)")
    expect(gemm).to_contain_text("# </script><b>")
    wait = max((it for it in kernel.costs if it.awaited), key=lambda it: it.share)
    shown = python.locator(".wait", has_text=f"waiting for {wait.awaited}", has=page.get_by_text(f"{wait.share:.1%}"))
    expect(shown.first).to_contain_text(wait.group)

    gemm.click()
    expect(cpp.locator(".chosen").first).to_be_in_viewport()
    expect(cpp.locator(".chosen", has_text="WarpgroupGemm")).to_have_count(1)

    cpp.locator(".line", has_text="tl::tma_store(").first.click()
    expect(python.locator(".chosen")).to_contain_text("T.copy(acc, C[")
    expect(cpp.locator(".chosen", has_text="WarpgroupGemm")).to_have_count(0)

    page.locator(".costliest button").first.click()
    (_, line), _ = kernel.costliest[0]
    expect(python.locator(".chosen .number")).to_have_text(str(line))
    expect(python.locator(".chosen")).to_be_in_viewport()

    page.set_viewport_size({"width": 400, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
