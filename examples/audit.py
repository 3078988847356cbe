"""Audit an adapter that you know nothing about: python examples/audit.py [ADAPTER]"""

import sys
import tempfile
from pathlib import Path

import tlcrack

model = tlcrack.load(sys.argv[1] if len(sys.argv) > 1 else tlcrack.DEMO)
result = tlcrack.crack(model, budget=45)
print(result)

page = Path(tempfile.mkdtemp(), "report.html")
tlcrack.views.report(result).save(page)
print("The report is in", page)

if result.secrets and result.secrets[0].key:
    print(tlcrack.explain(model, key=result.secrets[0].key))
