import pytest
from containers.node import Node


@pytest.fixture
def bed():
    """Replaces the usual bed, so that `live` and `node` have their daemon on the system socket."""
    with Node() as made:
        yield made
