"""Every backend exports state in the same layout, and that layout survives the trip between hosts."""

import numpy as np
import pytest
from op_cases import assert_close, case_graph

from tokend.kernels.backend import Lane
from tokend.kernels.devices import open_backend
from tokend.kernels.split import messages
from tokend.kernels.state import PageTables

TOKENS, PAGES, OTHER_PAGES = [3, 1, 4, 1, 5, 9, 2], PageTables([1]), PageTables([0])


def sent(message):
    return messages.decode(messages.encode(message), type(message))


@pytest.mark.parametrize("name", ["attention-latent", "attention-shorter-values", "selective-scan-odd"])
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "reference"), ("reference", "cpu")], ids="-".join)
def test_one_device_goes_on_from_the_state_of_another(name, devices):
    source, target = (open_backend(case_graph(name), device) for device in devices)
    layout = source.state.layout
    for backend in source, target:
        backend.state.reserve(1 << 20)
    wanted = source.start([Lane(TOKENS, 0, PAGES, [5, 6], saves=[(4, 1)])]).run().hidden
    for cache in layout.caches:
        write = sent(messages.WriteKV(cache, OTHER_PAGES, 0, *source.state.read_kv(cache, PAGES, 0, 5)))
        target.state.write_kv(write.cache, write.pages, write.start, write.keys, write.values)
    for block in layout.blocks:
        write = sent(messages.WriteRecurrent(block, 2, *source.state.read_recurrent(block, 1)))
        target.state.write_recurrent(write.block, write.slot, write.history, write.matrices)
    found = target.start([Lane(TOKENS[5:], 5, OTHER_PAGES, [0, 1], resume=2)]).run().hidden
    assert np.isfinite(wanted).all()
    assert_close([[found]], [[wanted]], 4e-3)
