import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

import stepdiv
from stepdiv.cli.app import app

ROOT = Path(__file__).parent.parent

# -S keeps an editable install from lending the wheel what it lacks.
FIRST_USE = """
import json, sys, warnings
sys.path += sys.argv[1:]
import torch

for name in ("fcntl", "grp", "pwd", "resource", "termios"):  # which Windows lacks
    sys.modules[name] = None
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always")
    import stepdiv
    entropies = [stepdiv.entropy(torch.zeros(4)).item() for _ in range(2)]
print(json.dumps([stepdiv.__file__, entropies, [str(each.message) for each in said]]))
from stepdiv.cli.app import app

app(["doctor", "--json"])
"""


def test_importing_loads_no_heavy_library():
    script = "import sys, torch, stepdiv; stepdiv.entropy(torch.ones(3)); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert "stepdiv._cpu" in loaded
    assert not {"transformers", "sklearn", "triton", "matplotlib", "pandas"} & set(loaded)


# Hides every package but those three and what they themselves require.
WITH_NO_DEPENDENCIES = """
import sys
from importlib import metadata
from packaging.requirements import Requirement

def needed(name):
    required = map(Requirement, metadata.requires(name) or ())
    plain = (r.name for r in required if not r.marker or r.marker.evaluate({"extra": ""}))
    return {metadata.distribution(name).name}.union(*map(needed, plain))

installed = needed("torch") | needed("numpy") | needed("safetensors") | {"stepdiv"}
for module, owners in metadata.packages_distributions().items():
    if installed.isdisjoint(owners) and module not in sys.stdlib_module_names:
        sys.modules[module] = None
assert sys.modules["transformers"] is sys.modules["regex"] is None

import torch, stepdiv

hidden, weight = torch.ones(2, 3), torch.zeros(4, 3, requires_grad=True)
logits, ids = hidden @ weight.T, torch.tensor([[0], [1]])
entropies = [
    stepdiv.entropy(logits),
    stepdiv.token_stats(logits, backend="torch").entropy,
    stepdiv.linear_token_stats(hidden, weight).entropy,
    torch.ops.stepdiv.entropy(logits),
    -stepdiv.logprobs(logits, ids),
    -stepdiv.linear_logprobs(hidden, weight, ids),
]
zeros = [
    stepdiv.self_certainty(logits),
    stepdiv.divergences(logits, logits).kl,
    stepdiv.pairwise_divergences(logits).js,
    stepdiv.linear_divergences(hidden, weight, hidden, weight).kl,
]
sum(x.sum() for x in entropies + zeros).backward()
print([[x.mean().item() for x in entropies + zeros], weight.grad[:, 0].tolist()])
"""


def test_the_ops_need_only_torch_numpy_and_safetensors():
    said = subprocess.check_output([sys.executable, "-P", "-c", WITH_NO_DEPENDENCIES])
    values, gradient = json.loads(said)
    assert values == pytest.approx([1.386294] * 6 + [0] * 4, abs=1e-5)
    assert gradient == pytest.approx([-1, -1, 1, 1], abs=1e-5)


def test_every_public_name_resolves():
    assert all(getattr(stepdiv, name) is not None for name in stepdiv.__all__)
    assert not hasattr(stepdiv, "nothing")


@pytest.mark.slow
def test_with_no_compiler_the_wheel_has_all_but_the_kernels_and_says_so(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    junk = shutil.ignore_patterns(".*", "__pycache__", "*.so", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, source, symlinks=True, ignore=junk)
    folders = {"stepdiv": source / "stepdiv", "stepdiv/kernels": source / "kernels"}
    expected = {
        f"{name}/{path.relative_to(folder)}"
        for name, folder in folders.items()
        for path in folder.rglob("*")
        if path.is_file()
    }
    pip = [sys.executable, "-m", "pip", "wheel", "-v", "--no-deps", "--no-build-isolation", source]
    broken = {"CC": "false", "CXX": "false", "PATH": "", "CUDA_HOME": str(tmp_path)}
    plain = {"PYTHONPATH": "", "TRITON_INTERPRET": "0", "STEPDIV_REQUIRE_CPU_KERNELS": ""}
    options = {"cwd": tmp_path, "text": True, "env": os.environ | plain | broken}
    said = subprocess.check_output(pip, stderr=subprocess.STDOUT, **options)
    assert "stepdiv is installed without stepdiv._cpu" in said
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if "dist-info" not in name} == expected
        wheel.extractall(installed)

    command = [sys.executable, "-S", "-P", "-c", FIRST_USE, installed, *sys.path]
    first, _, doctor = subprocess.check_output(command, **options).partition("\n")
    file, entropies, (warning,) = json.loads(first)
    assert Path(file).is_relative_to(installed)
    assert entropies == pytest.approx([1.386294] * 2)
    assert "not built" in warning and "torch" in warning
    checks = {check["backend"]: check for check in json.loads(doctor)["backends"]}
    assert "not built" in checks["cpu"]["detail"] and checks["torch"]["status"] == "ok"


def test_the_command_gives_the_version_that_the_changelog_opens_with():
    said = CliRunner().invoke(app, ["--version"])
    newest = re.search(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1]
    assert (said.exit_code, said.output) == (0, f"stepdiv {newest}\n")
