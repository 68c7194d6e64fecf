"""Times the reads that must stay quick on runs from large_run.py, beside a plain pyarrow read.

python -m benchmarks.scale FOLDER...

Each is a new process, the best of two. `read` leaves out Python's start and the imports, and
`whole` has them. On a busy machine, go by the CPU times.
"""

import subprocess
import sys

LAYER = "block7/dense0"  # not imported: a child starts with its parent's peak memory

_PROGRAM = """import contextlib, io, pathlib, resource, sys, time
run = pathlib.Path(sys.argv[1])
{imports}
start, cpu = time.perf_counter(), time.process_time()
with contextlib.redirect_stdout(io.StringIO()):
    {read}
print(time.perf_counter() - start, time.process_time() - cpu, time.process_time())
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)"""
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


def measure(run: str, imports: str, read: str) -> list[float]:
    command = [sys.executable, "-c", _PROGRAM.format(imports=imports, read=read), run]
    return [float(figure) for figure in subprocess.check_output(command).split()]


if __name__ == "__main__":
    for run in sys.argv[1:]:
        print(f"{run}\n{'':22}    read, s  its CPU, s  whole CPU, s  peak, MB")
        for name, code in READS.items():
            wall, cpu, whole, peak = min(measure(run, *code) for _ in range(2))
            print(f"{name:22} {wall:10.2f} {cpu:11.2f} {whole:13.2f} {peak:9.0f}", flush=True)
