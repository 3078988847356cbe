import re
from pathlib import Path

import tlcrack

LAYERS = """core weights verdict hooks metrics engine prompts loading lens leakage search attacks evidence auditing
cracking remedy views planting bench scanning cli"""


def test_imports_run_one_way():
    order = LAYERS.split()
    root = Path(tlcrack.__file__).parent
    upward = [
        (str(file), imported)
        for file in root.rglob("*.py")
        if (own := file.relative_to(root).parts[0].removesuffix(".py")) not in ("__init__", "__main__")
        for imported in re.findall(r"^\s*from tlcrack\.(\w+)", file.read_text(), re.MULTILINE)
        if order.index(imported) > order.index(own)
    ]
    assert not upward


def test_no_search_can_reach_the_prompts_of_a_trial():
    root = Path(tlcrack.__file__).parent
    files = [*(root / "search").glob("*.py"), *(root / "attacks").glob("*.py")]
    assert files
    assert not [file for file in files if "UNSEEN_PROMPTS" in file.read_text()]
