"""What the tests of real processes share."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
MODEL = """
import torch
model = torch.nn.Linear(3, 5)
model(torch.ones(2, 3)).sum().backward()
"""
MODEL_MACS = 2 * 3 * 5


def execute(folder, *words, **options):
    return subprocess.run(words, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=180, **options)
