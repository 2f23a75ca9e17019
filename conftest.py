"""Fixtures shared by the host's and the plugins' tests."""

import logging
import os
import sys

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

if "PYTEST_XDIST_WORKER" in os.environ:  # workers would fight over the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# specframe keeps 32 oneDNN kernels, to bound memory. Tests would compile theirs again and again.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "1024")
os.environ.setdefault("LRU_CACHE_CAPACITY", "1024")

pytest.register_assert_rewrite("support")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    from specframe.core.garbage import freeze_gc

    freeze_gc()


@pytest.fixture(autouse=True, scope="session")
def _faster_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU:
            from support import interpreter

            interpreter.speed_up(patch)
        yield


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    for variable in [name for name in os.environ if name.startswith("SPECFRAME_")]:
        monkeypatch.delenv(variable)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_lasting_kernel_hooks(monkeypatch):
    """A warm-up adds one for the rest of the process."""
    from triton import knobs

    monkeypatch.setattr(knobs.runtime.kernel_load_start_hook, "calls", [])


@pytest.fixture(autouse=True)
def _no_hidden_faults(request, monkeypatch):
    """The engine contains a drafter's faults, so a test of the text would pass with it dead."""
    from specframe.spec_decode.faults import FaultLog

    faults, report = [], FaultLog.report
    monkeypatch.setattr(FaultLog, "report", lambda *x: (faults.append(x[1:]), report(*x)))
    yield
    assert not faults or request.node.get_closest_marker("faulty_drafter"), faults[0]


@pytest.fixture(params=["reference", "triton"])
def backend(request):
    from support.backends import REFERENCE, TRITON

    with (REFERENCE if request.param == "reference" else TRITON).active() as active:
        yield active


@pytest.fixture
def run(monkeypatch, capsys):
    """The command line, in this process: gives its exit status, stdout and stderr."""
    from specframe.cli import main

    monkeypatch.setenv("SPECFRAME_DEVICE", "cpu")
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger = logging.getLogger("specframe")

    def run(*arguments):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(sys, "argv", ["specframe", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        logger.setLevel(logging.NOTSET)
        return exited.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
