import inspect
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from threadpoolctl import ThreadpoolController

import mcqr_dist
from mcqr_dist.execution.threads import single_blas_thread
from tests.support import draw, run, write_store


def test_only_the_first_run_says_that_it_compiles(tmp_path):
    store, environment = write_store(tmp_path / "d.zarr", *draw(500)[:2]), os.environ | {"NUMBA_CACHE_DIR": tmp_path}
    said = ["compiling" in run("fit", store, env=environment, check=True).stderr for _ in range(2)]
    assert said == [True, False]


def test_an_install_with_nowhere_to_cache_kernels_still_fits(tmp_path):
    """Files stand where Numba would make its folders, which stops root too."""
    package = shutil.copytree(
        Path(mcqr_dist.__file__).parent, tmp_path / "mcqr_dist", ignore=shutil.ignore_patterns("__pycache__")
    )
    for path in [tmp_path / "home", *(file.with_name("__pycache__") for file in package.rglob("__init__.py"))]:
        path.touch()
    store = write_store(tmp_path / "d.zarr", *draw(500)[:2])
    kept = {name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    script = "import mcqr_dist; print(mcqr_dist.__file__, mcqr_dist.fit('d.zarr').loss)"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=kept | {"HOME": tmp_path / "home"}, text=True, timeout=300
    )
    assert printed.split() == [str(package / "__init__.py"), str(mcqr_dist.fit(store).loss)]
    assert not list(tmp_path.rglob("*.nbi"))


def test_a_kernel_runs_when_its_cache_cannot_be_written(tmp_path):
    """A limit on the size of files fails Numba's writes as a full disk does."""
    (tmp_path / "script.py").write_text(
        "import resource\n"
        "from mcqr_dist.kernels import kernel\n"
        "@kernel\n"
        "def double(x):\n"
        "    return 2 * x\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))\n"
        "print(double(21), len(double.signatures))\n"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": tmp_path}
    assert subprocess.check_output([sys.executable, "-B", tmp_path / "script.py"], env=environment) == b"42 1\n"
    assert not list(tmp_path.rglob("*.nb*"))


def test_overlapping_tasks_hold_blas_to_one_thread_and_then_restore_it():
    blas, entered, alone, seen = (
        ThreadpoolController().select(user_api="blas"),
        threading.Event(),
        threading.Event(),
        [],
    )

    def counts():
        return {library["num_threads"] for library in blas.info()}

    def outlast():
        with single_blas_thread():
            entered.set()
            alone.wait(10)
            seen.append(counts())

    before, second = counts(), threading.Thread(target=outlast)
    with single_blas_thread():
        second.start()
        entered.wait(10)
    alone.set()
    second.join()
    assert (seen, counts()) == ([{1}], before)


def test_editors_can_read_every_public_signature():
    """Python evaluates annotations when they are asked for, so each name in them must exist or be quoted."""
    public = [getattr(mcqr_dist, name) for name in mcqr_dist.__all__] + [*vars(mcqr_dist.cluster).values()]
    methods = [method for owner in filter(inspect.isclass, public) for _, method in inspect.getmembers(owner)]
    returns = [inspect.signature(f).return_annotation for f in filter(inspect.isfunction, public + methods)]
    assert mcqr_dist.Fit in returns
