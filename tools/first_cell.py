"""first_cell.py CHECKOUT OLD_VERSION: a notebook's start, in a session that holds an old jax.

`check_install.sh` runs this in an environment of its own, in a folder with nothing but the wheel.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax

checkout, old_version = sys.argv[1:]
assert jax.__version__ == old_version, jax.__version__
cells = json.loads(Path(checkout, "notebooks", "1-tour.ipynb").read_text("utf-8"))["cells"]
code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]

for attempt in ("which installs", "run again without a restart"):
    try:
        exec(code[0], {})
    except RuntimeError as error:
        if "Restart" not in str(error):
            raise
        print(f"ok: the first cell, {attempt}, says: {error}", flush=True)
    else:
        sys.exit(f"FAILED: the first cell, {attempt}, asks for no restart")

small = os.environ | {"JAX_FILLER_QUICK": "1", "MPLBACKEND": "Agg"}
subprocess.run([sys.executable, "-c", "\n".join(code)], env=small, check=True)
print("ok: after a restart the whole notebook runs")
