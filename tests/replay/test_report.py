import csv
import io

import numpy as np
import pytest

from duetto.replay import compare
from duetto.replay.report.charts import mean_in_bins, waiting_jobs
from duetto.replay.timings import Runs, Timings
from tests.support.browser import browser, page  # noqa: F401

HOSTILE = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(2)>',
    "{{ 7 * 7 }} $\\frac$ </style></title>",
    "\u202eright to left " + "W" * 500,
]
NODE = "nodes: [{name: n, count: COUNT, devices: [{kind: gpu, model: v100, price: 2}]}]"


@pytest.fixture
def opened(cli, write, page, tmp_path):  # noqa: F811
    """In each burst, one user's long job arrives ahead of three others' short ones."""
    rows = [
        (f"{user}{burst}", burst * 2000, seconds, seconds, 1, user, user, 50)
        for burst in range(5)
        for user, seconds in zip(HOSTILE, (1000, 100, 100, 100), strict=True)
    ]
    content = io.StringIO()
    header = ("id", "submit", "runtime", "estimate", "gpus", "user", "name", "wait", "<img src=x onerror=alert(3)>")
    csv.writer(content).writerows([header, *rows, (HOSTILE[0], 0, 1, 1, 64, "", "", "")])
    trace = write(content.getvalue(), "<img src=x onerror=alert(4)>.csv")
    small, large = (write(NODE.replace("COUNT", count), f"<i onclick=x>{count}.yaml") for count in "14")
    report = tmp_path / "report.html"
    cli("compare", trace, "-t", small, "-t", large, "-p", "fifo", "-p", "sjf", "--report", report)
    page.goto(report.as_uri())
    return page


def test_the_report_in_a_browser(opened):
    assert opened.locator("body > *").first.get_attribute("id") == "verdict"
    assert "lower under sjf than under fifo" in opened.inner_text("h1")
    assert "95% interval" in opened.inner_text("#verdict")
    assert "(recorded)" in opened.locator(".policies").first.inner_text()
    assert "mean fee" in opened.locator(".policies").first.inner_text()
    assert opened.locator("#what-if .better").count() == 2
    assert "20 jobs replayed and 1 skipped" in opened.inner_text("#assumptions")

    users = opened.locator(".groups").first
    assert [text.strip() for text in users.locator("tr:has(.bar.worse) th").all_inner_texts()] == [HOSTILE[0]]
    assert users.locator(".bar.better").count() == 3
    assert all(name in users.inner_text() for name in HOSTILE[:3])
    assert opened.locator("script, i, [onerror], [onclick]").count() == 0

    assert opened.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
    assert [url for url in opened.requested if not url.startswith("data:")] == [opened.url]
    for width in (1200, 390):
        opened.set_viewport_size({"width": width, "height": 800})
        assert opened.evaluate("document.documentElement.scrollWidth") <= width
        assert opened.evaluate("[...document.querySelectorAll('.scroll')].every(t => t.scrollWidth <= t.clientWidth)")


def test_a_report_of_one_job_of_no_length_claims_nothing(write):
    comparison = compare(write("id,submit,runtime\n1,0,0\n"), policies=["fifo", "sjf"], replays=2)
    report = comparison.report()
    assert "No policy beats fifo" in report
    assert "Jobs hardly wait" in report


def test_a_stopped_job_waits_between_its_runs():
    jobs = np.array([1])
    runs = Runs(np.array([1, 1]), np.array([0.0, 20]), np.array([10.0, 30]))
    timings = Timings(jobs, np.array([0.0]), np.array([10.0]), np.array([30.0]), runs)
    assert waiting_jobs(timings, np.array([0.0, 10, 20, 30])).tolist() == [0, 1, 0]


def test_use_over_time_is_a_mean_over_each_bin():
    starts, ends, amounts = np.array([[0.0, 5], [10, 25], [2, 4]])
    assert mean_in_bins(starts, ends, amounts, np.array([0.0, 10, 20, 30])).tolist() == [4, 4, 2]
