import pytest

from tests.state.helpers import FORMS


@pytest.fixture(params=FORMS)
def form(request):
    """Gives a state as it is, or as `load` returns it from a new or an old checkpoint."""
    return FORMS[request.param]
