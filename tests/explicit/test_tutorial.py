from tests.frontend.snippets import manual_examples


def test_the_tutorial_runs_and_its_mistake_is_reported(capsys):
    manual_examples("docs/tutorial.md")
    report = capsys.readouterr().out
    assert "missing wait" in report and "T.tma_copy(" in report and "T.wgmma_gemm(" in report
