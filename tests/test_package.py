import subprocess
import sys

import stepdiv


def test_importing_loads_no_heavy_library():
    script = "import sys, torch, stepdiv; stepdiv.entropy(torch.ones(3)); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert "stepdiv._cpu" in loaded
    assert not {"transformers", "sklearn", "triton", "matplotlib", "pandas"} & set(loaded)


def test_every_public_name_resolves():
    assert all(getattr(stepdiv, name) is not None for name in stepdiv.__all__)
    assert not hasattr(stepdiv, "nothing")
