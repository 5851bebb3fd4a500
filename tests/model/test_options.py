"""The option declarations, and what derives from them."""

import pytest

from pgtasks import InvalidOption, Limit
from pgtasks.model.options import OPTIONS, CallOptions, DeclaredOptions


@pytest.mark.parametrize("typed_dict", [CallOptions, DeclaredOptions])
def test_type_checkers_see_exactly_the_declared_options(typed_dict):
    assert typed_dict.__optional_keys__ - {"retry_on"} == OPTIONS.keys()


def test_a_limit_refuses_a_window_without_a_rate():
    with pytest.raises(InvalidOption, match="per=60 but no rate"):
        Limit("api", concurrency=100, per=60)
