import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers' spinning threads would slow each other
os.environ["KERAS_BACKEND"] = os.environ.get("TEST_KERAS_BACKEND", "tensorflow")


def pytest_collection_finish():
    """The frameworks' own millions of objects would slow each collection, and each discovery."""
    gc.freeze()
