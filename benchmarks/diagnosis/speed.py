"""Times `diagnose` on a run from large_run.py, beside a plain read of its statistics.

python -m benchmarks.diagnosis.speed FOLDER
"""

import sys
import time

import pyarrow.parquet as pq

from gradsight import diagnose

folder = sys.argv[1]
for label, job in [
    ("gs.diagnose", lambda: diagnose(folder)),
    ("pyarrow, one column", lambda: pq.read_table(f"{folder}/records", columns=["name", "norm"])),
]:
    start = time.perf_counter()
    job()
    print(f"{label:24}{time.perf_counter() - start:6.2f} s")
