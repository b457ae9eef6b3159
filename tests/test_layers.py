"""Imports run one way, down the table in docs/architecture.md."""

import ast
import graphlib
import importlib.util

from support import ROOT

LAYERS = [
    "__init__",
    "cli",
    "convert",
    "mindrecord",
    "formats",
    "transforms",
    "huggingface",
    "lightning",
    "loader",
    "dataset",
    "explore",
    "runtime",
    "collate",
    "sources",
    "plan",
    "storage",
    "columns",
    "features",
    "errors",
    "_compat",
    "_native",
    "_support",
]


def imports():
    """What each module imports from the package, other than for annotations."""
    package = ROOT / "torchrec_io"
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in package.rglob("*.py")}
    found = {}
    for module, path in paths.items():
        names, tree = set(), ast.parse(path.read_text())
        tree.body = [n for n in tree.body if not (isinstance(n, ast.If) and ast.unparse(n.test) == "TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                names |= {base, *(f"{base}.{alias.name}" for alias in node.names)}
        found[module] = names & set(paths)
    return found


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_only_the_public_api_is_at_the_top():
    found = {path.stem for path in (ROOT / "torchrec_io").glob("*.py")} - {"__init__"}
    assert found == {"collate", "errors", "features", "huggingface", "lightning", "loader", "mindrecord", "transforms"}


def test_no_module_imports_one_above_it_or_itself_in_a_circle():
    found = imports()
    assert len(list(graphlib.TopologicalSorter(found).static_order())) > 100
    assert [(module, other) for module in found for other in found[module] if layer(other) < layer(module)] == []
