"""Has a run write down the tensors that it cannot return, by TensorFlow's own debug watches.

They add no op to the user's graph. They make each loop take one iteration at a time, so the order
of a tensor's dumps is that of its iterations.
"""

import re
import shutil
import tempfile
import threading
import uuid
from collections import defaultdict
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf

from gradsight._core.tensors import Array

v1 = tf.compat.v1
Dumped = dict[tuple[str, int], list[tuple[int, Array]]]  # by node and output: time and value
EVERYTHING = ("*", -1)

_DUMP = re.compile(r"[^/]+/(.+)_(\d+)_DebugIdentity_(\d+)(?:-(\d+))?")
_INLINED = re.compile(r"/_\d+(?=/)")


def node_key(name: str) -> str:
    """A running node's name, without the numbers that inlining gave to its functions."""
    return _INLINED.sub("", name)


class Dumps:
    def __init__(self, watched: Iterable[tuple[str, int]]) -> None:
        self._watched = list(watched)
        self._token = uuid.uuid4().hex
        self.nodes: dict[str, Any] = {}  # the graph as it runs, after optimisation

    @property
    def _folder(self) -> Path:
        # The same for every step, since a session builds and keeps an executor for each folder.
        return Path(tempfile.gettempdir(), f"gradsight-{self._token}-{threading.get_ident()}")

    def open(self, options: Any) -> None:
        """Add the watches to these run options."""
        self._folder.mkdir(mode=0o700)
        options.debug_options.reset_disk_byte_usage = True
        for node, slot in self._watched:
            options.debug_options.debug_tensor_watch_opts.add(
                node_name=node,
                output_slot=slot,
                debug_ops=["DebugIdentity"],
                debug_urls=[f"file://{self._folder}"],
                tolerate_debug_op_creation_failures=True,
            )

    def read(self, wanted: Container[tuple[str, int]]) -> Dumped:
        folder, files = self._folder, []
        for path in filter(Path.is_file, folder.rglob("*")):
            if path.name.startswith("_tfdbg_graph_"):  # written at the first step only
                graph = v1.GraphDef.FromString(v1.Event.FromString(path.read_bytes()).graph_def)
                self.nodes |= {node_key(node.name): node for node in graph.node}
            elif found := _DUMP.fullmatch(path.relative_to(folder).as_posix()):
                key = node_key(found[1]), int(found[2])
                files.append((int(found[3]), int(found[4] or 0), key, path))
        dumped: Dumped = defaultdict(list)
        for time, _, key, path in sorted(files):
            if key in wanted:
                tensor = v1.Event.FromString(path.read_bytes()).summary.value[0].tensor
                if tensor.dtype:
                    dumped[key].append((time, tf.make_ndarray(tensor)))
        return dict(dumped)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
