"""Sends messages through Apprise, in a process of its own, so that the service neither loads it nor waits for it.

It reads a JSON list of messages, and writes a line for each, with its position and why it failed, if it did.
"""

import json
import logging
import logging.handlers
import os
import sys

import apprise


def main() -> None:
    os.nice(5)
    warnings = logging.handlers.BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)  # Apprise names URLs and payloads at lower levels.
    logging.getLogger("apprise").addHandler(warnings)
    asset = apprise.AppriseAsset(app_id="Duetto", app_desc="Duetto", image_url_mask="", interpret_emojis=False)
    for position, message in enumerate(json.load(sys.stdin)):
        warnings.flush()
        sender, error = apprise.Apprise(asset=asset), ""
        if not sender.add(message["url"]):
            error = "Apprise does not accept the destination's URL"
        elif not sender.notify(message["body"], message["title"], message["kind"], apprise.NotifyFormat.TEXT):
            error = warnings.buffer[0].getMessage() if warnings.buffer else "it was refused"
        print(json.dumps([position, error]), flush=True)


if __name__ == "__main__":
    main()
