import pytest

from tests.adapters.tensorflow.session.support import dialect_graph


@pytest.fixture(params=["resource", "ref"])
def graph(request):
    with dialect_graph(request.param) as graph:
        yield graph
