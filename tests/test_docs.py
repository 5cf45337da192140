"""The code blocks of the docs run, their links resolve, and they list every public name."""

import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from synthetic_data import make_clusters

import jhash

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "BUILD_NOTES.md", *sorted((ROOT / "docs").glob("*.md"))]
# Installing, the benchmarks and the long drivers are run by `.ci/run` and the Makefile's targets.
SKIPPED_COMMANDS = re.compile(
    r"make |pip |pytest|sudo |srun |python -m |python (scripts|benchmarks)/|.*run_all"
)


def read_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def find_pages(language):
    return [pytest.param(page, id=page.stem) for page in PAGES if read_blocks(page, language)]


@pytest.mark.parametrize("page", find_pages("python"))
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in read_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)


@pytest.fixture
def example_files(tmp_path):
    """The files that the docs' commands name."""
    from PIL import Image

    h5py = pytest.importorskip("h5py")
    views, labels, _ = make_clusters()
    image, text, ids = views["image"], views["text"], labels.argmax(1)
    for name in ("examples", "experiments"):
        (tmp_path / name).symlink_to(ROOT / name)
    for name in ("photos", "shards"):
        (tmp_path / name).mkdir()
    rows = ["image,text,labels"]
    for number, colour in enumerate(["red", "blue", "green", "orange"] * 10):
        # Copies of an image stay on one side of a split, so each image has its own noise.
        noise = np.random.default_rng(number).integers(0, 256, (40, 40, 3), np.uint8)
        image_file = Image.blend(Image.new("RGB", (40, 40), colour), Image.fromarray(noise), 0.3)
        image_file.save(tmp_path / "photos" / f"{number}.jpg")
        rows.append(f"photos/{number}.jpg,{colour} wall number {number},{colour}")
    (tmp_path / "photos.csv").write_text("\n".join(rows))
    arrays = {"embeddings": image, "shards/0": image[:50], "shards/1": image[50:]}
    for name, array in (arrays | {"q": image[::9] > 0, "db": image > 0}).items():
        np.save(tmp_path / name, array)
    for name, column in {"q.txt": ids[::9], "db.txt": ids, "labels.csv": ids}.items():
        np.savetxt(tmp_path / name, column, "%d")
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file.update({"vgg/fc7": image, "bow": text, "annotations": labels})
    scipy.io.savemat(tmp_path / "tags.mat", {"YAll": text})
    parts = {"x_train": image[::2], "x_test": image[1::2], "y_train": ids[::2], "y_test": ids[1::2]}
    scipy.io.savemat(tmp_path / "set.mat", parts)
    return tmp_path


@pytest.mark.thorough
@pytest.mark.parametrize("page", find_pages("sh"))
def test_shell_blocks_run(page, example_files, launch):
    for line in "".join(read_blocks(page, "sh")).replace("\\\n", "").splitlines():
        if (
            not line
            or SKIPPED_COMMANDS.match(line)
            or ("$JHASH_DATA" in line and "JHASH_DATA" not in os.environ)
        ):
            continue
        command = re.sub(r"^(?:jhash (\w+)|python launch/(\w+)\.py)", r"\1\2", line)
        arguments = shlex.split(os.path.expandvars(command), comments=True)
        if arguments[0] == "sweep" and not re.search("--seeds=1", line):
            # These take minutes. Asking for a report checks their files, methods and settings.
            error = launch(*arguments, "--notrain", "--workdir=none", cwd=example_files, fails=True)
            assert "holds no run" in error
        else:
            launch(*arguments, cwd=example_files)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#=]*)#?([^)=]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_is_documented():
    methods = {method.__name__ for method in jhash.METHODS.values()}
    for page, names in ("reference", set(jhash.__all__) - methods), ("research", jhash.ops.__all__):
        text = (ROOT / "docs" / f"{page}.md").read_text()
        assert not [name for name in names if f"`{name}`" not in text]
