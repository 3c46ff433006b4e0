"""Each folder of the engine and of the package imports only what its first lines allow."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CRATE, PACKAGE = ROOT / "crates/zeroshard/src", ROOT / "python/zeroshard"
# Single files that any folder may use, and that use none.
RUST_LEAVES, PYTHON_LEAVES = {"error", "sync", "text"}, {"_core"}


def allowed(header):
    [sentence] = re.findall(r"May import: ([^.]*)\.", header.read_text())
    return set(re.findall(r"`(\w+)`", sentence))


def rust_imports(path, root=CRATE):
    """The first name after each ``crate::``, or after enough ``super::`` to reach the root."""
    source = re.sub(r"//.*", "", path.read_text().partition("#[cfg(test)]\nmod tests {")[0])
    depth = len(path.relative_to(root).parts) - (path.name == "mod.rs")
    return set(re.findall(rf"(?:\bcrate::|(?:super::){{{depth}}})(\w+|\{{)", source))


def python_imports(path, root=PACKAGE):
    names, depth = set(), len(path.relative_to(root).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            names |= {node.module.split(".")[0]} if node.module else {a.name for a in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names |= {"zeroshard"} & {node.module.split(".")[0]}
        elif isinstance(node, ast.Import):
            names |= {"zeroshard"} & {alias.name.split(".")[0] for alias in node.names}
    return names


@pytest.mark.parametrize(
    "root, header, imports, leaves",
    [
        (CRATE, "mod.rs", rust_imports, RUST_LEAVES),
        (PACKAGE, "__init__.py", python_imports, PYTHON_LEAVES),
    ],
    ids=["rust", "python"],
)
def test_folders_import_what_they_declare_and_form_no_circle(root, header, imports, leaves):
    folders = [path.parent for path in root.glob(f"*/{header}")]
    graph = {folder.name: allowed(folder / header) for folder in folders}
    assert len(graph) >= 10
    for folder in folders:
        files = folder.rglob(f"*{Path(header).suffix}")
        used = {
            name: path.name
            for path in files
            if "tests" not in path.relative_to(root).with_suffix("").parts
            for name in imports(path) - leaves - {folder.name}
        }
        assert set(used) == graph[folder.name], f"{folder.name} imports {used}"
    graphlib.TopologicalSorter(graph).prepare()


def test_the_shared_files_import_no_folder():
    for name in RUST_LEAVES:
        assert rust_imports(CRATE / f"{name}.rs") <= RUST_LEAVES


def test_every_spelling_of_an_import_is_seen(tmp_path):
    (tmp_path / "low").mkdir()
    rust, python = tmp_path / "low/part.rs", tmp_path / "low/part.py"
    rust.write_text("use crate::a::B;\nuse super::{C, D};\nuse super::super::e;\nuse crate::{f};")
    python.write_text("from .. import a\nfrom .b import c\ndef f():\n from ..d.e import f")
    assert rust_imports(rust, tmp_path) == {"a", "e", "{"}
    assert python_imports(python, tmp_path) == {"a", "d"}
