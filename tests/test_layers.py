import ast

from helpers import HERE

PACKAGE = HERE.parent / "gsvgd_jax"
LAYERS = [
    ["_results", "_compile"],
    ["_inputs", "_linalg", "_control"],
    ["_gaussian", "_recurrence"],
    ["_potentials", "_wasserstein", "_kernels"],
    ["_geometry", "_mobility", "_models", "_designs"],
    ["_fit", "_operators"],
    ["_flow", "_sensitivity"],
    ["_sup", "_stability"],
    ["_studies"],
    ["_plots"],
    ["_claims"],
    ["_edges"],
    ["__main__"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def test_imports_run_one_way():
    checked = 0
    for file in PACKAGE.rglob("*.py"):
        parts = file.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                assert DEPTH[node.module.split(".")[0]] < DEPTH[parts[0]], (file, node.module)
                checked += 1
    assert checked > 50
