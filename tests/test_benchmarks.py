from benchmarks import report


def test_the_docs_table_is_that_of_the_stored_results():
    assert "| `wide` | **raytrain** |" in report.page()
    assert report.PAGE.read_text() == report.page(), "run `python -m benchmarks.report`"
