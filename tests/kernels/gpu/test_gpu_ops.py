import pytest
from op_cases import CASES, assert_close, case_contexts, case_graph, expected, run_contexts

from tokend.kernels.gpu.backend import CudaShard


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name):
    assert_close(run_contexts(CudaShard(case_graph(name), range(1), 0), case_contexts(name)), expected(name), 4e-3)
