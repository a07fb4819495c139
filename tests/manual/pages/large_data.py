from functools import partial

import pytest


def prepare_page(namespace, request):
    """Run the page's Dask workers as threads. `pipeline/test_large_data.py` tests processes."""
    distributed = pytest.importorskip("dask.distributed")
    cluster = partial(distributed.LocalCluster, processes=False, protocol="tcp://")
    request.getfixturevalue("monkeypatch").setattr(distributed, "LocalCluster", cluster)
