from types import SimpleNamespace

import psutil
import pytest
import yaml

from duetto import InputError
from tests.notifications.servers import mail_server, web_server
from tests.support.service import Service, eventually


@pytest.fixture(scope="module")
def site(only_if_slow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notifications")
    with web_server() as web, mail_server() as mail:
        notifications = {
            "mail_url": f"mailto://{mail.place}?from=duetto@lab.test",
            "mail_domains": ["lab.test"],
            "destinations": {name: {"url": f"json://{web.place}/{name}?rto=600"} for name in ("team", "stuck")},
        }
        (folder / "config.yaml").write_text(yaml.safe_dump({"notifications": notifications}))
        with Service(folder, "--config", folder / "config.yaml") as service, service.client() as admin:
            token = admin.create_token("ann")["secret"]
            with service.client(token) as ann:
                yield SimpleNamespace(service=service, ann=ann, token=token, web=web, mail=mail)


def posted(site, name):
    """What the destination `team` has been sent about jobs with this name. It gets its messages in order."""
    [last] = site.ann.wait(site.ann.submit(["true"], notify=["team"]))
    eventually(lambda: any(f"job {last.id} " in body["title"] for _, body in site.web.received))
    return [body for path, body in site.web.received if path == "/team" and f"({name})" in body["title"]]


def test_only_the_events_asked_for_are_sent(site):
    def submit(script, *events, **options):
        return site.ann.submit(["sh", "-c", script], name="events", notify=["team"], notify_on=events, **options)

    jobs = [
        submit("true", "failure"),
        submit("exit 3", "start", "requeue", "end", "failure", retries=1, retry_delay=0),
        submit("sleep 60", "failure", time_limit=0.1),
        submit("true", held=True),
    ]
    site.ann.cancel(jobs[3])
    site.ann.wait(jobs)
    bodies = posted(site, "events")
    said = [[body["title"].partition(") ")[2] for body in bodies if f"job {job} " in body["title"]] for job in jobs]
    assert said == [[], ["started", "is back in the queue", "started", "failed"], ["timed out"], ["was cancelled"]]
    [failure] = [body for body in bodies if body["title"].endswith("failed")]
    assert (failure["type"], "Exit status: 3" in failure["message"]) == ("failure", True)


def test_an_array_is_reported_once_unless_its_tasks_are_asked_for(site):
    command = ["sh", "-c", "[ $DUETTO_ARRAY_INDEX != 1 ]"]
    once = site.ann.submit(command, name="once", array=20, notify=["team"], notify_on=["start", "failure"])
    each = site.ann.submit(command, name="each", array=3, notify=["team"], notify_on=["failure", "tasks"])
    site.ann.wait([once, each])
    started, failed = posted(site, "once")
    assert started["title"] == f"Duetto array {once} (once) started"
    assert "Tasks: 19 succeeded, 1 failed" in failed["message"]
    assert [body["title"] for body in posted(site, "each")] == [
        f"Duetto job {each + 2}, task 1 of array {each} (each) failed",
        f"Duetto array {each} (each) failed",
    ]


def test_mail_goes_to_the_address_alone_whatever_the_job_is_called(site):
    name = "x\r\nBcc: b@other.test <!channel> <a href=//x>"
    words = ["--notify", "mail", "--notify", "ann+runs@lab.test", "--name", name, "--wait", "--", "true"]
    site.service.run("submit", *words, env={"DUETTO_TOKEN": site.token})
    eventually(lambda: len(site.mail.received) == 2)
    assert sorted(to for to, _ in site.mail.received) == [["ann+runs@lab.test"], ["ann@lab.test"]]
    for _, message in site.mail.received:
        assert message["Bcc"] is None
        assert message["Subject"].endswith("(x__Bcc_ b_other.test __channel_ _a href=__x_) succeeded")


def test_a_destination_that_hangs_delays_neither_jobs_nor_other_destinations(site):
    site.ann.wait(site.ann.submit(["true"], name="first", notify=["stuck"]))
    eventually(lambda: any(path == "/stuck" for path, _ in site.web.received))
    site.ann.wait(site.ann.submit(["true"], name="second", notify=["stuck", "team"]))
    assert len(posted(site, "second")) == 1
    scheduler = psutil.Process(site.ann.info()["scheduler_pid"])
    assert any("duetto.actors.notifications.sender" in child.cmdline() for child in scheduler.children())


def test_a_bad_request_is_refused_and_adds_no_job(site):
    before = site.ann.info()["totals"].get("submitted")
    with pytest.raises(InputError, match=r"cannot notify 'json://127.0.0.1/x'; choose from: stuck, team, mail"):
        site.ann.submit(["true"], notify=["json://127.0.0.1/x"])
    with pytest.raises(InputError, match="'finish' is not an event"):
        site.ann.submit(["true"], notify_on=["finish"])
    assert site.ann.info()["totals"].get("submitted") == before
