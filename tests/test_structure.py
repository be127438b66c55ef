"""The rules of docs/design.md that the linters do not hold."""

import ast

from runs import ROOT


def test_no_module_imports_a_private_name_of_another():
    for path in [*ROOT.glob("common/**/*.py"), *ROOT.glob("train_*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("common")):
                assert not [alias.name for alias in node.names if alias.name.startswith("_")], path


def test_only_making_a_plan_imports_the_planner():
    for path in set(ROOT.glob("common/**/*.py")) - set(ROOT.glob("common/run/plan/*")):
        imports = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ImportFrom)]
        assert not [node.module for node in imports if "plan" in (node.module or "").split(".")], path
