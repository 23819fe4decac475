import os
import stat
import subprocess
import sys

import jax
import pytest

import jax_filler as jf
from jax_filler.datasets import write_text_csv
from jax_filler.support.files import exclusive
from tests import toy

WRITERS = {
    "table": lambda path: write_text_csv(path, {"id": [1]}),
    "model": lambda path: jf.save(path, {"params": toy.features(2)}),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_link_a_mode_and_a_pipe_stay_what_they_are(write, tmp_path):
    file, link, pipe = (tmp_path / name for name in ("file", "link", "pipe"))
    file.touch(0o640)
    link.symlink_to(file)
    write(link)
    assert link.is_symlink()
    assert stat.S_IMODE(file.stat().st_mode) == 0o640
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write(pipe)
    assert pipe.is_fifo()
    assert len(os.read(reader, 10_000)) == file.stat().st_size > 0
    os.close(reader)


def test_a_second_run_on_a_checkpoint_folder_stops(tmp_path):
    options = {"key": jax.random.key(0), "checkpoint": jf.Checkpoints(tmp_path)}
    with exclusive(tmp_path, ""), pytest.raises(jf.InputError, match="Another run is using"):
        jf.train(toy.FIVE["gcn"], *toy.problem(), **options)


def test_a_killed_write_leaves_a_private_copy_that_the_next_one_removes(tmp_path):
    script = (
        "import os, pathlib, sys\n"
        "from jax_filler.support.files import writing\n"
        "with writing(pathlib.Path(sys.argv[1])) as scratch:\n"
        "    scratch.write_text('secret')\n"
        "    os._exit(1)"
    )
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script, tmp_path / "file"], check=False)
    (left,) = (path for path in tmp_path.iterdir() if path.read_text() == "secret")
    assert stat.S_IMODE(left.stat().st_mode) == 0o600
    WRITERS["table"](tmp_path / "file")
    (tmp_path / "usual").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert sorted(os.listdir(tmp_path)) == ["file", "usual"]
