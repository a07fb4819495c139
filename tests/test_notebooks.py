import os
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@each_notebook
def test_is_stored_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not list_outputs(notebook)


@pytest.fixture(scope="module")
def kernel():
    """One kernel for all notebooks, which then share their imports and compiled code."""
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_core.utils import run_sync

    # With no directories to search, "python3" is this interpreter and not the user's own kernel.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    run_sync(manager.start_kernel)(env=environment)
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@each_notebook
def test_runs_draws_and_leaves_no_files(path, kernel, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    reset = f"%reset -f\n__import__('os').chdir({str(tmp_path)!r})"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(reset))
    client = nbclient.NotebookClient(notebook, km=kernel, timeout=600)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()

    assert any("image/png" in output.get("data", ()) for output in list_outputs(notebook))
    assert not list(tmp_path.iterdir())
