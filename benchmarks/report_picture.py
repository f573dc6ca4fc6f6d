"""Makes docs/images/report.png, the top of a report on a generated workload: python -m benchmarks.report_picture"""

import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from duetto.replay import Inputs, compare
from tests.support.browser import QUIET

PICTURE = Path(__file__).resolve().parents[1] / "docs/images/report.png"


def main() -> None:
    comparison = compare(
        Inputs(workload="mixed", overrides=["workload.jobs=500", "rules=live"]),
        ["cloud"],
        ["easy", "planner", "dual"],
        replays=5,
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        page.set_viewport_size({"width": 1080, "height": 900})
        page.set_content(comparison.report())
        legend = page.locator(".legend").first.bounding_box()
        shot = page.screenshot(full_page=True, clip={"x": 0, "y": 0, "width": 1080, "height": legend["y"] + 34})
    Image.open(io.BytesIO(shot)).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
