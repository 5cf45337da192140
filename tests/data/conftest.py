import pytest


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    """Changes to an empty directory, and returns a function that writes text or bytes in it."""
    monkeypatch.chdir(tmp_path)

    def write(content, name="table.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write
