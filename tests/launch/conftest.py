import os

import pytest


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a script on the PATH, in what the launch scripts take for their environment."""
    folder = tmp_path / "venv/bin"
    folder.mkdir(parents=True)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("BERTJAX_VENV", str(folder.parent))

    def write(name, script):
        (folder / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (folder / name).chmod(0o755)

    write("pip", f'echo "${{@: -1}}" >> {tmp_path}/installed')
    return write
