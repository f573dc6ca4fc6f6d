"""The live page, in real Chromium."""

import os
import re

import pytest
from playwright.sync_api import expect

from duetto.actors.http.page.routes import JOBS_PER_PAGE, OUTPUT_BYTES
from tests.support.browser import browser, page  # noqa: F401
from tests.support.service import eventually

HOSTILE = [
    "<img src=x onerror=alert(1)>",
    "</script><script>alert(2)</script>",
    '" onmouseover="alert(3)',
    "W" * 1000,
]

expect.set_options(timeout=60_000)


@pytest.fixture
def visit(front, page):  # noqa: F811
    """Signs in through the form, and goes to a view."""

    def go(view="", user="alice"):
        page.goto(f"{front.url}/#{view}")
        page.get_by_label("Token").fill(front.tokens.get(user, user))
        page.get_by_role("button", name="Sign in").click()
        return page

    return go


@pytest.fixture(scope="module")
def alice(front):
    with front.service.client(front.tokens["alice"]) as client:
        yield client


def test_only_a_token_opens_the_page_and_it_goes_into_no_address(front, visit):
    tab = visit(user="wrong")
    expect(tab.get_by_role("alert")).to_contain_text("the token is unknown")
    visit()
    expect(tab.locator("#service")).to_contain_text("alice")
    tab.reload()
    tab.get_by_role("button", name="Sign out").click()
    expect(tab.get_by_label("Token")).to_be_visible()
    assert not any(front.tokens["alice"] in url for url in tab.requested)


def test_hostile_names_and_output_stay_text(alice, visit):
    odd = os.fsdecode(b"a\xff\x1b[2J") + "\u202eb"
    ids = alice.submit_many([{"command": ["echo", name], "name": name} for name in [*HOSTILE, odd]])
    alice.wait(ids)
    tab = visit()
    for name in [*HOSTILE, r"a\xff\x1b[2J\u202eb"]:
        expect(tab.get_by_role("link", name=name, exact=True)).to_be_visible()
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert tab.locator("td").evaluate_all("cells => cells.every(cell => cell.scrollWidth <= cell.clientWidth)")
    tab.get_by_role("link", name="Timeline").click()
    expect(tab.locator(".bar")).to_have_count(len(ids))
    for job, name in zip(ids, HOSTILE, strict=False):
        tab.evaluate(f"location.hash = 'job?id={job}'")
        expect(tab.locator("pre")).to_have_text(name)
        assert not tab.locator("#view img, #view script").count()
        assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_job_is_watched_from_waiting_to_cancelled(front, alice, visit):
    front.client.drain("fpga", "<b>new card</b>")
    job = alice.submit(["sh", "-c", "echo flashed; sleep 600"], fpgas=1)
    tab = visit("nodes")
    expect(tab.locator(".nodes .card").first).to_contain_text("<b>new card</b>")
    expect(tab.locator(".tile", has_text="u280")).to_contain_text(re.compile("0 free0 of 2 in use2 unavailable"))
    tab.evaluate(f"location.hash = 'job?id={job}'")
    expect(tab.locator(".notice")).to_contain_text(alice.why(job)["message"])
    front.client.resume("fpga")
    expect(tab.locator("pre")).to_have_text("flashed")
    expect(tab.locator("dl")).to_contain_text("emulated fpga: u280 #0")
    tab.get_by_role("button", name="Cancel job").click()
    eventually(lambda: alice.status(job).state == "cancelled")


def test_a_workflow_leads_to_its_tasks_and_can_be_cancelled(front, visit, tmp_path):
    front.submit_workflow(tmp_path, HOSTILE[0], "sleep 600")
    tab = visit("workflows")
    tab.get_by_role("link", name=HOSTILE[0]).click()
    expect(tab.locator("tbody td:nth-child(-n+2)")).to_have_text([HOSTILE[0], "running", "second", "waiting"])
    tab.get_by_role("button", name="Cancel workflow").click()
    expect(tab.locator(".notice")).to_have_text("cancelled by alice")


def test_a_workflows_failed_tasks_can_be_shown_alone(front, visit, tmp_path):
    workflow = front.submit_workflow(tmp_path, "first", "false")
    tab = visit(f"workflow?id={workflow}")
    tab.get_by_role("link", name="1 failed").click()
    expect(tab.locator("tbody td:nth-child(-n+2)")).to_have_text(["first", "failed"])


def test_nodes_prints_a_line_for_each_node(front):
    assert len(front.service.run("nodes").stdout.splitlines()) == 1 + 3


def test_another_user_sees_no_command_output_or_cancel(alice, visit):
    job = alice.submit(["echo", "SECRET"], name="visible", held=True)
    tab = visit(f"job?id={job}", "bob")
    expect(tab.get_by_role("heading", name="visible")).to_be_visible()
    assert "SECRET" not in tab.content()
    expect(tab.get_by_role("button", name="Cancel job")).to_have_count(0)


def test_a_hundred_thousand_jobs_are_paged_and_searched(alice, visit):
    needle = alice.submit(["true"], name="a Nédle[*] here", tag="sweep-7", held=True)
    array = alice.submit(["true"], array="1-100000", held=True)
    tab = visit("jobs?state=pending")
    rows = tab.locator("tbody tr")
    expect(rows).to_have_count(JOBS_PER_PAGE)
    expect(rows.first).to_contain_text(str(array + 100_000))
    tab.get_by_role("link", name="Older").click()
    expect(rows.first).to_contain_text(str(array + 100_000 - JOBS_PER_PAGE))
    expect(rows.first).to_contain_text(f"true [{100_000 - JOBS_PER_PAGE}]")
    for field, part in [("Name contains", "NÉDLE[*"), ("Tag contains", "eep-7")]:
        tab.get_by_role("link", name="Show all").click()
        expect(tab.get_by_role("link", name="Show all")).to_have_count(0)
        tab.get_by_label(field).fill(part)
        tab.get_by_role("button", name="Find").click()
        expect(rows.locator("td:first-child")).to_have_text([str(needle)])
        expect(tab.locator(".tile b")).to_have_text(["0", "1", "0", "0", "0", "0"])


def test_the_timeline_has_every_attempt_at_its_length_under_a_backlog(front, alice, visit):
    """The job ends long after its last attempt, because it is cancelled while it waits for a retry."""
    retried = alice.submit(["sh", "-c", "sleep 0.2; false"], hosts=["gpu-1"], retries=5, retry_delay=1)
    eventually(lambda: (job := alice.status(retried)).attempts > 1 and job.state == "pending")
    alice.hold(retried)
    alice.cancel(alice.submit(["true"], array="1-5000", held=True))
    alice.cancel(retried)
    history = alice.wait(retried) and alice.status(retried).history
    bars = [bar for bar in front.request("GET", "/page/timeline").json()["bars"] if bar["job"] == retried]
    assert sorted((bar["started"], bar["ended"]) for bar in bars) == [(one.started, one.ended) for one in history]
    tab = visit("timeline")
    tab.get_by_label("Node", exact=True).select_option("gpu-1")
    expect(tab.locator(".track a:not(.bar)")).to_have_text(["gpu-1"])
    expect(tab.locator(f".bar[title^='{retried} ']")).to_have_count(len(history))
    expect(tab.locator(".axis span").first).to_have_text(re.compile(r"\d:\d\d"))


def test_the_timeline_has_no_more_rows_than_jobs_can_run_at_once(alice, visit):
    alice.wait(alice.submit(["true"], array="1-300", hosts=["fpga"]))
    tab = visit("timeline?node=fpga")
    expect(tab.locator(".bar[title*='[300]']")).to_have_count(1)
    assert len(set(tab.locator(".bar").evaluate_all("bars => bars.map(bar => bar.style.top)"))) <= 4


def test_an_array_that_has_started_says_why_the_rest_wait(alice, visit):
    array = alice.submit(["sleep", "600"], array="3-9%1", hosts=["gpu-0"], gpus=1, gpu_memory="4GiB")
    tab = visit(f"job?id={array}")
    expect(tab.locator(".notice")).to_contain_text("6 tasks waiting. The next: its array may run 1 at once")
    expect(tab.locator("dl")).to_contain_text("1 GPU with 4 GiB, 1 CPU, on gpu-0")
    alice.cancel(array)
    alice.wait(array)


def test_a_job_that_was_moved_shows_its_progress_expected_end_and_the_reason(front, alice, visit):
    front.client.set_policy("tests.support.moving.Moving")
    script = "for n in 1 2 3 4; do echo $n 10 > $DUETTO_PROGRESS; sleep 0.3; done; exec sleep 600"
    job = alice.submit(["sh", "-c", f"[ $DUETTO_ATTEMPT = 1 ] || exec sleep 600; {script}"], gpus=1, resumable=True)
    eventually(lambda: alice.status(job).attempts == 2)
    front.client.roll_back_policy()
    tab = visit(f"job?id={job}")
    stop = alice.status(job).history[0]
    assert stop.reason
    expect(tab.locator("tbody tr").first).to_contain_text(re.compile(f"stopped.*[34]0%.*{re.escape(stop.reason)}"))
    expect(tab.locator("dl")).to_contain_text("stopped 1 time")
    tab.get_by_role("link", name="Jobs").click()
    expect(tab.locator("tr", has_text=str(job)).locator(".progress")).to_have_text(re.compile("[34]0% ends "))
    alice.cancel(job)


def test_a_cancel_that_does_not_arrive_is_sent_again(alice, visit):
    job = alice.submit(["true"], held=True)
    tab = visit(f"job?id={job}")
    tab.route("**/cancel*", lambda route: route.abort())
    tab.get_by_role("button", name="Cancel job").click()
    expect(tab.get_by_role("alert")).to_contain_text(f"Still trying to cancel job {job}")
    tab.unroute("**/cancel*")
    expect(tab.get_by_role("alert")).to_be_empty()
    assert alice.status(job).state == "cancelled"


def test_output_redraws_progress_bars_and_keeps_the_selection(alice, visit, tmp_path):
    first = r"yes $(printf %099d 0) | head -3000; printf 'pick me\n1%%\r2%%'; echo 1 4 > $DUETTO_PROGRESS"
    second = r"printf '\r3%%\n\rinner\033[A\r4%%\r\n'"
    script = f"{first}; until [ -e go ]; do sleep 0.05; done; {second}; sleep 600"
    job = alice.submit(["sh", "-c", script], cwd=tmp_path, nodes=2)
    tab = visit(f"job?id={job}&rank=1")
    expect(tab.locator("pre")).to_contain_text(re.compile(r"pick me\n2%$"))
    expect(tab.locator("#view")).to_contain_text(f"duetto logs {job} --rank 1")
    expect(tab.locator(".progress")).to_contain_text("25%")
    tab.locator("pre").evaluate(
        "({firstChild: text}) => getSelection().setBaseAndExtent(text, text.length - 10, text, text.length - 3)"
    )
    (tmp_path / "go").touch()
    expect(tab.locator("pre")).to_contain_text(re.compile(r"pick me\n4%\ninner$"))
    assert tab.evaluate("getSelection().toString()") == "pick me"
    alice.cancel(job)


@pytest.mark.parametrize("lines", [3, 60_000, 900_000])
def test_the_end_of_any_output_is_found(front, alice, lines):
    job = alice.submit(["seq", str(lines)])
    whole = front.output(job)
    reply = front.request("GET", f"/page/jobs/{job}/output")
    assert (reply.content, int(reply.headers["Duetto-End"])) == (whole[-OUTPUT_BYTES:], len(whole))
