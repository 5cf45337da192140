import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))


@pytest.mark.thorough
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_improves_map_by_training(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    before, after = map(float, re.findall(r"mAP (\S+)", capsys.readouterr().out))
    assert after > before + 0.02
