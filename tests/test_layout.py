"""Imports point down only, as docs/architecture.md lists the folders."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import fa_fused
import fa_kernels

# From the top down. A folder may use those on later lines, and itself.
LAYERS = [
    ["fa_fused.cli"],
    ["fa_fused.comparison", "fa_fused.optimizing"],
    ["fa_fused.hf", "fa_fused.vllm"],
    ["fa_fused.serving", "fa_fused.quantize", "fa_fused.scaled_linear", "fa_fused.sdpa"],
    ["fa_fused.compile"],
    ["fa_fused.passes"],
    ["fa_fused.match"],
    ["fa_fused.graph"],
    ["fa_fused.common"],
    ["fa_kernels.attention", "fa_kernels.linear"],
    ["fa_kernels.kv_cache"],
    ["fa_kernels.quant"],
    ["fa_kernels.common"],
    ["fa_kernels.runtime"],
]
DEPTH = {folder: depth for depth, folders in enumerate(LAYERS) for folder in folders}
FILES = {
    ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for root in (Path(package.__file__).parent for package in (fa_fused, fa_kernels))
    for path in root.rglob("*.py")
}


def imports_of(module):
    """Those inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            members = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {member if member in FILES else node.module for member in members}
    return found & FILES.keys()


def folder_of(module):
    return ".".join(module.split(".")[:2])


def points_down(user, used):
    user, used = folder_of(user), folder_of(used)
    return user == used or DEPTH[user] < DEPTH[used]


IMPORTS = {module: imports_of(module) for module in FILES}


def test_imports_point_down():
    assert {folder_of(module) for module in FILES} == {"fa_fused", "fa_kernels", *DEPTH}
    pairs = [(user, used) for user in FILES if "." in user for used in IMPORTS[user]]
    assert len(pairs) > 300
    assert [pair for pair in pairs if "." in pair[1] and not points_down(*pair)] == []


def test_cuda_includes_point_down():
    root = FILES["fa_kernels"].parent
    pairs = [
        [f"fa_kernels.{folder}" for folder in (path.relative_to(root).parts[0], included)]
        for path in root.rglob("*.cu*")
        for included in re.findall(r'#include "(\w+)', path.read_text())
    ]
    assert pairs and all(points_down(*pair) for pair in pairs)


def test_no_modules_import_each_other_in_a_circle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (
            r"torch\._(?:C|dynamo|inductor|functorch|subclasses|dispatch|higher_order_ops)\b",
            {"fa_fused.common.torch_private", "fa_kernels.runtime.inductor_shim"},
        ),
        (r"triton\.runtime|triton\.compiler|packed_metadata", {"fa_kernels.runtime.triton_launch"}),
    ],
)
def test_private_apis_stay_in_their_modules(pattern, homes):
    assert {name for name, path in FILES.items() if re.search(pattern, path.read_text())} == homes
