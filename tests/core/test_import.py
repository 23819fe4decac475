import os
import subprocess
import sys

SCRIPT = """
import jax

before = dict(jax.config.values)
import jax_filler, jax_filler.baselines

changed = [name for name, value in before.items() if jax.config.values[name] != value]
# JAX refuses this setting once a back end has started.
jax.config.update("jax_num_cpu_devices", 3)
print(changed, len(jax.devices("cpu")))
"""


def test_importing_changes_no_setting_and_starts_no_back_end():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment
    )
    assert result.stdout == "[] 3\n", result.stderr
