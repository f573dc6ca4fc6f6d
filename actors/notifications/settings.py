"""The destinations that the administrator allows. A user only ever chooses among them."""

import re
from typing import Annotated, NamedTuple
from urllib.parse import quote

from msgspec import Meta, field

from duetto.platform.errors import InputError
from duetto.platform.topology import Document

MAIL = "mail"

# Mail servers read %, ! and quotes in the part before the @ as a route to another host.
_MAILBOX = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,63}")
_Name = Annotated[str, Meta(pattern=r"^[\w-]{1,64}\Z")]
_Domain = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9.-]*\Z")]
_Url = Annotated[str, Meta(pattern=r"^\w+://\S+\Z")]


class Destination(Document, frozen=True):
    url: _Url  # Where to send, in Apprise's form.
    users: tuple[str, ...] = ()  # Who may use it. By default, everybody may.


class Recipient(NamedTuple):
    """Where one message goes. The URL may hold a password, so only the name is ever shown."""

    name: str
    url: str


class NotificationSettings(Document, frozen=True):
    # The mail server in Apprise's form, such as `mailtos://smtp.example.org?from=duetto@example.org`.
    mail_url: Annotated[str, Meta(pattern=r"^mailtos?://\S+\Z")] | None = None
    mail_domains: tuple[_Domain, ...] = ()  # Users may send mail to these domains.
    destinations: dict[_Name, Destination] = field(default_factory=dict)  # Other places to send to, by name.

    def __post_init__(self) -> None:
        if bool(self.mail_url) != bool(self.mail_domains):
            raise ValueError("mail needs both mail_url and mail_domains")
        if MAIL in self.destinations:
            raise ValueError(f"the name {MAIL} is kept for mail_url; give the destination another")

    def route(self, user: str, wanted: str) -> Recipient:
        """Raises `InputError` unless the user may send to this name or mail address."""
        allowed = {name: it.url for name, it in self.destinations.items() if not it.users or user in it.users}
        if wanted in allowed:
            return Recipient(wanted, allowed[wanted])
        if self.mail_url:
            mailbox, _, domain = (f"{user}@{self.mail_domains[0]}" if wanted == MAIL else wanted).partition("@")
            if _MAILBOX.fullmatch(mailbox) and domain.isascii() and domain.lower() in map(str.lower, self.mail_domains):
                separator = "&" if "?" in self.mail_url else "?"
                return Recipient(MAIL, f"{self.mail_url}{separator}to={quote(f'{mailbox}@{domain.lower()}', safe='')}")
        choices = [*allowed, *([MAIL, f"an address at {' or '.join(self.mail_domains)}"] if self.mail_url else [])]
        advice = f"choose from: {', '.join(choices)}" if choices else "the administrator has allowed you no destination"
        raise InputError(f"cannot notify {wanted!r:.100}; {advice}")
