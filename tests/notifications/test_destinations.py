import logging
from urllib.parse import parse_qs, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duetto.actors.notifications import outbox
from duetto.actors.notifications.outbox import Notification, Outbox
from duetto.actors.notifications.settings import NotificationSettings
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from tests.notifications.servers import web_server
from tests.support.service import eventually


def load(written):
    return validate(written, NotificationSettings, "notifications")


SETTINGS = load(
    {
        "mail_url": "mailto://127.0.0.1?from=duetto@lab.test",
        "mail_domains": ["lab.test", "Partner.test"],
        "destinations": {"team": {"url": "json://127.0.0.1/a"}, "own": {"url": "json://127.0.0.1/b", "users": ["ann"]}},
    }
)


def recipients(route):
    return parse_qs(urlsplit(route.url).query)["to"]


def test_users_reach_the_destinations_that_are_theirs():
    assert SETTINGS.route("bob", "team").url == "json://127.0.0.1/a"
    assert SETTINGS.route("ann", "own").url == "json://127.0.0.1/b"
    assert recipients(SETTINGS.route("bob", "mail")) == ["bob@lab.test"]
    assert recipients(SETTINGS.route("bob", "b.o+b@PARTNER.test")) == ["b.o+b@partner.test"]


@pytest.mark.parametrize(
    "wanted",
    [
        *("own", "", "json://127.0.0.1/a", "bob", "bob@other.test", "bob@lab.test.other.test", "bob@sub.lab.test"),
        *("a@lab.test,b@other.test", "a%other.test@lab.test", "other.test!a@lab.test", "a@other.test@lab.test"),
        *("a@lab.test\n", "a\nBcc: b@lab.test", "a&smtp=127.0.0.2&x=@lab.test", '"a"@lab.test', "a b@lab.test"),
    ],
)
def test_any_other_destination_is_refused_with_the_choices(wanted):
    with pytest.raises(InputError, match=r"cannot notify .*; choose from: team, mail, an address at lab.test or"):
        SETTINGS.route("bob", wanted)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("ab.+-_&=?#%@,; \n", max_size=5))
def test_a_user_name_gives_one_recipient_or_is_refused(user):
    try:
        route = SETTINGS.route(user, "mail")
    except InputError:
        return
    assert parse_qs(urlsplit(route.url).query) == {"from": ["duetto@lab.test"], "to": [f"{user}@lab.test"]}


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ({"mail_url": "mailto://127.0.0.1"}, "both mail_url and mail_domains"),
        ({"mail_url": "json://127.0.0.1", "mail_domains": ["lab.test"]}, "mail_url"),
        ({"destinations": {"mail": {"url": "json://127.0.0.1"}}}, "kept for mail_url"),
        ({"destinations": {"team": {"url": "127.0.0.1/hook"}}}, "url"),
    ],
)
def test_a_mistake_in_the_settings_is_named(written, cause):
    with pytest.raises(InputError, match=cause):
        load(written)


def test_a_refused_message_is_tried_again_and_the_log_shows_no_url(monkeypatch):
    monkeypatch.setattr(outbox, "RETRY_SECONDS", (0,))
    monkeypatch.setattr(outbox, "MOST_WAITING", 2)
    warnings = []
    monkeypatch.setattr(outbox, "log", logging.Logger("outbox"))
    monkeypatch.setattr(outbox.log, "handle", lambda record: warnings.append(record.reason))
    with web_server() as web:
        box = Outbox("team")
        for url in (f"json://{web.place}/flaky", "unheardof://hunter2", f"json://{web.place}/too-many"):
            box.add(Notification(1, "ann", url, "title", "body", "info"))
        eventually(lambda: not len(box))
        box.close()
    assert [path for path, _ in web.received] == ["/flaky", "/flaky"]
    assert [reason for reason in warnings if "given up" in reason] == [
        "Apprise does not accept the destination's URL (given up)"
    ]
    assert any("500" in reason for reason in warnings)
    assert any("2 messages of ann are waiting" in reason for reason in warnings)
    assert "hunter2" not in str(warnings)
