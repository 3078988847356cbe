import doctest
import importlib
import pkgutil

import pytest
import tiny

import tlcrack

NAMES = [
    module.name for module in pkgutil.walk_packages(tlcrack.__path__, "tlcrack.") if module.name != "tlcrack.__main__"
]
EXAMPLES = [
    test for name in NAMES for test in doctest.DocTestFinder().find(importlib.import_module(name)) if test.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_the_example_in_a_docstring_runs(example, model, adapter, base, hub, tmp_path):
    tiny.edit_config(adapter, base_model_name_or_path="owner/base")
    hub.repos["owner/base"] = base
    example.globs = {"tlcrack": tlcrack, "model": model, "adapter_folder": adapter, "tmp_path": tmp_path}
    assert doctest.DocTestRunner().run(example).failed == 0
