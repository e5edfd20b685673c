"""The Python interface in a real Jupyter kernel, with Ray and without."""

import os
import sys

import pytest
from jupyter_client import KernelManager

from harness.store.store import Store
from support import suites
from support.workspace import PLUGIN


class Notebook:
    def __init__(self, manager):
        self.manager = manager
        self.client = manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def execute(self, code, error=None, interrupt_at=None):
        """Run the cell `code`, and return the MIME bundles of its outputs."""
        bundles = []

        def handle_output(message):
            nonlocal interrupt_at
            if bundle := message["content"].get("data"):
                bundles.append(bundle)
                if interrupt_at and interrupt_at in bundle["text/plain"]:
                    interrupt_at = None
                    self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(code, output_hook=handle_output, timeout=400)
        assert reply["content"].get("ename") == error, "\n".join(
            reply["content"].get("traceback", [])
        )
        return bundles


@pytest.fixture
def notebook(tmp_path):
    manager = KernelManager(ip="127.0.0.1")
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "IPYTHONDIR": str(tmp_path / "ipython")}
    manager.start_kernel(env=os.environ | variables)
    try:
        instance = Notebook(manager)
        yield instance
        instance.client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_notebook_runs_edits_interrupts_and_runs_again(notebook):
    suite = {"plugins": ["mine.py"], "model": "mine", "datasets": ["toy-regions"], "seeds": [0]}
    suite["settings"] = suites.SMALL_SPLIT_SIZES
    notebook.execute(f"%%writefile mine.py\n{PLUGIN}")
    # By default, a Ray that the user has imported would listen on the network.
    notebook.execute(f"import ray\nimport harness\nsuite = {suite!r}")
    (plan,) = notebook.execute("harness.plan(suite)")
    assert "<table" in plan["text/html"] and "1 distinct trial: 1 new." in plan["text/plain"]

    *progress, result = notebook.execute("first = harness.run(suite)\nfirst")
    assert "0/1 trials" in progress[0]["text/plain"] and progress[-1]["text/plain"] == ""
    assert all(bundle.keys() == {"text/plain"} for bundle in progress), progress
    assert "<h4>Comparison on toy-regions" in result["text/html"]
    assert "Comparison on toy-regions" in result["text/plain"]
    notebook.execute("assert ray.util.get_node_ip_address() == '127.0.0.1'")

    notebook.execute("harness.run(suite, set={'model.width': 'wide'})", "InvalidInputError")
    endless_run = "harness.run(suite, set={'train.epochs': 100_000})"
    notebook.execute(endless_run, "KeyboardInterrupt", interrupt_at="epoch ")

    for scale, options in ((1, ""), (100, "debug=True")):
        notebook.execute(f"%%writefile mine.py\n{PLUGIN.replace('scale = 10', f'scale = {scale}')}")
        notebook.execute(f"harness.run(suite, {options})")
    records = Store("runs").list_records()
    assert sorted(record.state for record in records) == ["done", "done", "done", "partial"]
    assert len({record.weights for record in records if record.state == "done"}) == 3
