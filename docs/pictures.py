"""Redraw the manual's pictures: `python docs/pictures.py`.

A picture that directly follows a block of Python on a page shows the figure that the block drew.
Those of coverage.md are copied from results/, if its studies have written them there.
"""

import contextlib
import io
import re
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

from jaxcdf.cli.demo import write_demo

DOCS = Path(__file__).resolve().parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
COLOURS = 96  # which show no banding, in a third of the bytes
_BLOCK = re.compile(
    r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?(?:\n!\[[^]]*\]\(pictures/([\w-]+)\.png\))?",
    re.S | re.M,
)


def blocks(page):
    """Each block's code, with any output and the name of any picture that the page shows for it."""
    return _BLOCK.findall(page.read_text("utf-8"))


def run(page):
    """For each block in turn: the output shown, the output printed, and the picture's name."""
    names = {}
    for code, shown, picture in blocks(page):
        plt.close("all")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, page.name, "exec"), names)
        yield shown, printed.getvalue(), picture


def save(source, name):
    with Image.open(source) as image:
        small = image.convert("RGB").quantize(COLOURS, Image.Quantize.MAXCOVERAGE)
    small.save(DOCS / "pictures" / f"{name}.png", optimize=True)


if __name__ == "__main__":
    for name in re.findall(r"pictures/([\w-]+)\.png", (DOCS / "coverage.md").read_text("utf-8")):
        if (path := Path("results", f"{name}.png")).exists():
            save(path, name)
    plt.switch_backend("agg")
    plt.rcParams["figure.figsize"] = 6.8, 4
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_demo(Path("demo"))
        save("demo/demo.png", "demo")
        for page in PAGES:
            for _, _, picture in run(page) if any(block[2] for block in blocks(page)) else ():
                if picture:
                    plt.savefig("drawn.png", dpi=110)
                    save("drawn.png", picture)
