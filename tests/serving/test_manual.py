"""Runs the examples of docs/serving/. Each page needs every core of its service, so each starts its own."""

import pytest

from tests.docs import test_examples as manual


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("page", sorted((manual.ROOT / "docs/serving").glob("*.md")), ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, only_if_slow, request):
    assert all("test" in info for info, _, _ in manual.fences(page) if info[0] in manual.RUNNERS)
    manual.test_the_examples_run(page, tmp_path, True, request)
