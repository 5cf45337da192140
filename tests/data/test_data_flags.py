import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# absl's flags are global, so they are defined in a process of their own.
SCRIPT = """
import sys, types
from absl import flags
from jhash.cli import data_flags
assert "numpy" not in sys.modules
calls = []
def embed_class_names(dataset, name):
    calls.append((len(dataset.class_names), name))
    return dataset
sys.modules["jhash.encoders"] = types.SimpleNamespace(embed_class_names=embed_class_names)
flags.FLAGS(["", "--concepts=3", "--class_vectors=some/model", "--extra_view=audio=text",
             "--detail_columns=captions", "--data=jhash/data/bundled/emoji.npz"])
data = data_flags.load_dataset_from_flags()
assert calls == [(3, "some/model")], calls
assert list(data.views) == ["image", "audio"] and list(data.details) == ["captions"]
assert data_flags.get_flag_values()["concepts"] == 3
assert not {"jax", "scipy", "h5py"} & set(sys.modules)
"""


def test_flags_load_without_jax_and_embed_class_names():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
