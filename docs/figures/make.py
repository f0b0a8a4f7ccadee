"""Regenerate the guides' figures from their examples: python docs/figures/make.py [PAGE ...]"""

import re
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

FIGURE_DIRECTORY = Path(__file__).resolve().parent

for page in sys.argv[1:] or ("covariance", "emulation", "fitting"):
    text, namespace = (FIGURE_DIRECTORY.parent / f"{page}.md").read_text(), {}
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(example, namespace)
        for name in re.findall(r"\]\(figures/(.*?)\)", text):
            image = Image.open(name).convert("RGB").quantize(128)
            image.save(FIGURE_DIRECTORY / name, optimize=True)
