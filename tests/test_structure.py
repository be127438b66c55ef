"""The rules of docs/design.md that the linters do not hold."""

import ast

from runs import ROOT


def test_no_module_imports_a_private_name_of_another():
    for path in [*ROOT.glob("common/**/*.py"), *ROOT.glob("train_*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("common")):
                assert not [alias.name for alias in node.names if alias.name.startswith("_")], path


def test_common_and_the_scripts_imports_can_be_taken_in_at_a_glance():
    assert len([path for path in (ROOT / "common").iterdir() if path.name != "__pycache__"]) <= 10
    for script in ROOT.glob("train_*.py"):
        imports = [node for node in ast.parse(script.read_text()).body if isinstance(node, ast.ImportFrom)]
        assert sum(node.end_lineno - node.lineno + 1 for node in imports if node.module.startswith("common")) <= 10
