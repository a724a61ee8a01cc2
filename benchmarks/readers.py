"""How the time and memory of each reader grow with the data: python -m benchmarks.readers [ROWS ...]"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

SOURCES = {
    "Class folders": "photos",
    "A table of file names": "labels.csv",
    "A table of 64 pixels a row": "pixels.csv",
    "Parquet": "set.parquet",
    "zip": "photos.zip",
    "tar.gz": "photos.tar.gz",
}
# Linux's own figure, since ru_maxrss would start from that of the parent.
LOAD = """
import re, sys, time
from minidnn import data
start = time.process_time()
data.load(sys.argv[1], (8, 8, 1))
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(f"{time.process_time() - start:.2f} s, {peak / 1000:.0f} MB")
"""


def write_sets(root: Path, rows: int) -> None:
    """The same 8x8 grey pictures, in ten classes, in each form."""
    import pyarrow.parquet

    x = np.random.default_rng(0).integers(0, 256, (rows, 8, 8), np.uint8)
    y = np.arange(rows) % 10
    for label in range(10):
        (root / f"photos/{label}").mkdir(parents=True)
    files = []
    for row, pixels in enumerate(x):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG")
        files.append({"bytes": buffer.getvalue()})
        (root / f"photos/{y[row]}/{row}.jpg").write_bytes(buffer.getvalue())
    (root / "labels.csv").write_text("id,label\n" + "".join(f"{row},{label}\n" for row, label in enumerate(y)))
    header = ",".join(["label", *(f"pixel{place}" for place in range(64))])
    np.savetxt(root / "pixels.csv", np.column_stack([y, x.reshape(rows, -1)]), "%d", ",", header=header, comments="")
    pyarrow.parquet.write_table(pyarrow.table({"image": files, "label": y}), root / "set.parquet")
    for kind in ("zip", "gztar"):
        shutil.make_archive(str(root / "photos"), kind, root, "photos")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[1000, 100_000])
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as cache:
            write_sets(Path(root), rows)
            for name, source in SOURCES.items():
                command = [sys.executable, "-c", LOAD, f"{root}/{source}"]
                environment = os.environ | {"MINIDNN_CACHE": cache}
                first, again = (subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2))
                print(f"{rows:>9,}  {name:<28} first {first:<18} next {again}", flush=True)


if __name__ == "__main__":
    main()
