"""For MkDocs, which does not know the words by which the tests run a code block, such as `sh test slow`."""

import re


def on_page_markdown(markdown: str, **_: object) -> str:
    def opening(match: re.Match[str]) -> str:
        file = re.search(r"file=(\S+)", match[2])
        return match[1] + (f' title="{file[1]}"' if file else "")

    return re.sub(r"^( *```\w+) (.*)$", opening, markdown, flags=re.MULTILINE)
