import pytest

pytest.register_assert_rewrite("tests.exporters.runtime_models")
