"""Writes docs/search.png, a screenshot of the HTML results page for the bundled emoji.

    python -m scripts.readme_picture

It needs the packages that scripts/build_emoji.py needs, and Chromium.
"""

import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jhash
from scripts.build_emoji import draw_emoji

OUTPUT_PATH = Path(__file__).parent.parent / "docs" / "search.png"
COMMANDS = (
    ["train", "--method=fused", "--data=emoji.npz", "--workdir=run"],
    ["index", "--model=run", "--data=emoji.npz", "--index=index"],
    ["search", "--index=index", "--text=sunset over the sea", "--text=something sweet to eat"],
)


def main() -> None:
    data = jhash.load_dataset()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        paths = [directory / f"{row}.png" for row in range(len(data))]
        for emoji, path in zip(data.ids, paths, strict=True):
            draw_emoji(emoji).save(path)
        # The bundled features are of these images, so they are not embedded again.
        with_paths = dataclasses.replace(data, paths=paths, ids=[path.name for path in paths])
        jhash.save_dataset(directory / "emoji.npz", with_paths)
        for command in COMMANDS:
            output_flags = ["--k=5", "--output=hits.html"] * (command[0] == "search")
            launcher = [sys.executable, "-m", "jhash_launch", *command, *output_flags]
            subprocess.run(launcher, cwd=directory, check=True)
        browser = ["chromium", "--headless", "--disable-gpu", "--disable-background-networking"]
        browser += [
            "--disable-component-update",
            "--no-first-run",
            f"--user-data-dir={directory}/profile",
        ]
        browser += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium requires it as root.
        screenshot_flags = [
            "--window-size=1200,600",
            f"--screenshot={OUTPUT_PATH}",
            f"{directory}/hits.html",
        ]
        subprocess.run(browser + screenshot_flags, check=True)


if __name__ == "__main__":
    main()
