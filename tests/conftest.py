import atexit
import gc
import os
import shutil
import tempfile

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers' spinning threads would slow each other
os.environ["KERAS_BACKEND"] = os.environ.get("TEST_KERAS_BACKEND", "tensorflow")

# Tiny models spend their time in the compiler. XLA still fuses as usual, and only LLVM does less.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # one for all the processes of a run
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)

gc.set_threshold(50_000)  # importing and tracing make many objects, and little garbage


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Millions of older objects would slow each collection, and each discovery of models."""
    gc.collect()
    gc.freeze()
