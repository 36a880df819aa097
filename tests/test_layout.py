import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_imports_point_down_the_architectures_list():
    listing = (ROOT / "docs" / "architecture.md").read_text().split("```")[1]
    order = ", ".join(re.findall(r"^  (\w+(?:, \w+)*)", listing, re.M)).split(", ")
    upward = []
    for path in (ROOT / "stepdiv").rglob("*.py"):
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        if own.startswith("_") or own == "kernels":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            package, part, *_ = f"{getattr(node, 'module', '')}.".split(".")
            if package == "stepdiv" and part in order[: order.index(own)]:
                upward.append(f"{path.name} imports {node.module}")
    assert not upward
