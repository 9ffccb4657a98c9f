import ast
from collections import defaultdict
from pathlib import Path

import clusterctl


def test_a_class_name_means_one_thing():
    homes = defaultdict(list)
    for file in Path(clusterctl.__file__).parent.rglob("*.py"):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(str(file))
    # The inventory's [cluster] table has its name in the published schema, and api.Cluster is released.
    assert {name for name, files in homes.items() if len(files) > 1} == {"Cluster"}
