import pytest

from tests.frameworks.tf_graph.support import dialect_graph


@pytest.fixture(params=["resource", "ref"])
def graph(request):
    with dialect_graph(request.param) as graph:
        yield graph
