"""Times the reads that must stay quick on runs from large_run.py, beside a plain pyarrow read.

python -m benchmarks.scale FOLDER...

Each is a new process, the best of three. `read` leaves out Python's start and the imports, and
`whole` has them.
"""

import subprocess
import sys
import time

LAYER = "block7/dense0"  # not imported: a child starts with its parent's peak memory

_PROGRAM = """import contextlib, io, pathlib, resource, sys, time
run = pathlib.Path(sys.argv[1])
{imports}
start = time.perf_counter()
with contextlib.redirect_stdout(io.StringIO()):
    {read}
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)"""
_LOAD = "import gradsight as gs, gradsight._store.run"
_OVERVIEW = "from gradsight._store.overview import Reader, extremes"
READS = {
    "pyarrow, one series": (
        "import pandas, pyarrow.dataset, pyarrow.parquet as pq",
        "pq.read_table(run / 'records', columns=['step', 'norm'], "
        f"filters=[('name', '=', {LAYER!r}), ('kind', '=', 'activation_grad')])",
    ),
    "one series": (_LOAD, f"gs.load(run).stats({LAYER!r}, 'activation_grad')"),
    "loss": (_LOAD, "gs.load(run).scalars('loss')"),
    "show": (
        "import gradsight._export.layer_table; from gradsight._cli import main",
        "main(['show', str(run)], standalone_mode=False)",
    ),
    "overview": (_OVERVIEW, "extremes(Reader(run), ['activation_grad'], None, None, 1000)"),
    "overview, ratios": (_OVERVIEW, "extremes(Reader(run), ['update_ratio'], None, None, 1000)"),
    "overview, zoomed": (_OVERVIEW, "extremes(Reader(run), ['activation_grad'], 3000, 9000, 1000)"),
}


def measure(run: str, imports: str, read: str) -> tuple[float, float, float]:
    """The seconds of the read and of the whole process, and its peak memory in MB."""
    command = [sys.executable, "-c", _PROGRAM.format(imports=imports, read=read), run]
    start = time.perf_counter()
    seconds, peak = map(float, subprocess.check_output(command).split())
    return seconds, time.perf_counter() - start, peak


if __name__ == "__main__":
    for run in sys.argv[1:]:
        print(f"{run:24} read, s  whole, s  peak, MB")
        for name, code in READS.items():
            seconds, whole, peak = min(measure(run, *code) for _ in range(3))
            print(f"  {name:22} {seconds:7.2f} {whole:9.2f} {peak:9.0f}", flush=True)
