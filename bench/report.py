"""Prints what the page of a long run costs. With `--screenshot FILE.png`, makes the README's picture."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHYNAN = Path(sys.executable).with_name("whynan")


def page_of(program: Path, folder: Path) -> tuple[Path, float, float]:
    """With the CPU seconds and peak megabytes of `whynan report`."""
    subprocess.run([WHYNAN, "run", program], cwd=folder, capture_output=True)
    process = subprocess.Popen([WHYNAN, "report", "-o", "page.html"], cwd=folder, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return folder / "page.html", usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure(folder: Path) -> None:
    page, seconds, memory = page_of(ROOT / "bench/steps/deep_mlp.py", folder)
    events = sum(file.stat().st_size for file in folder.rglob("*.events"))
    print("| Events | Page | CPU time | Peak memory |\n|---|---|---|---|")
    print(
        f"| {events / 1e6:.0f} MB | {page.stat().st_size / 1e6:.2f} MB | {seconds:.1f} s | {memory:.0f} MB |"
    )


def screenshot(folder: Path, picture: str) -> None:
    from PIL import Image
    from playwright.sync_api import sync_playwright

    page = page_of(ROOT / "examples/diverging_gpt.py", folder)[0]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1300, "height": 1400}, color_scheme="dark")
        tab.goto(page.as_uri())
        tab.locator(".plot").first.wait_for()
        box = tab.locator("#heat").bounding_box()
        tab.screenshot(
            path=picture, clip={"x": 0, "y": 0, "width": 1300, "height": box["y"] + box["height"] + 12}
        )
    Image.open(picture).convert("RGB").quantize(dither=Image.Dither.NONE).save(picture, optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshot", metavar="FILE.png")
    picture = parser.parse_args().screenshot
    with tempfile.TemporaryDirectory() as scratch:
        screenshot(Path(scratch), picture) if picture else measure(Path(scratch))
