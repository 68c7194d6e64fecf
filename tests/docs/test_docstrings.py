"""Runs the example of each public name, after the package's own.

In a process of its own, since a model's names depend on which other models are alive.
"""

import doctest
import subprocess
import sys
import warnings

import gradsight as gs


def run(name, docstring, names):
    examples = doctest.DocTestParser().get_doctest(docstring, names, name, None, None)
    for example in examples.examples:  # an error's class is written without its private module
        example.exc_msg = example.exc_msg and f"...{example.exc_msg}"
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with warnings.catch_warnings():
        failed, attempted = runner.run(examples, clear_globs=False)
    print(name, "passed" if attempted and not failed else "FAILED")
    return examples.globs


def test_every_public_name_has_an_example_that_runs(tmp_path):
    done = subprocess.run([sys.executable, __file__], cwd=tmp_path, capture_output=True, text=True)
    expected = [f"{name} passed" for name in ("gradsight", *gs.__all__)]
    assert done.stdout.splitlines() == expected, done.stdout + done.stderr


if __name__ == "__main__":
    shared = run("gradsight", gs.__doc__, {})
    for public in gs.__all__:
        run(public, getattr(gs, public).__doc__, shared)
