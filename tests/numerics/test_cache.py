import shutil
from pathlib import Path

import marglik
from marglik.numerics import jit


def test_a_kernel_is_compiled_again_only_when_something_that_it_imports_changes(
    tmp_path, monkeypatch
):
    package = shutil.copytree(Path(marglik.__file__).parent, tmp_path / "marglik")
    monkeypatch.setattr(jit, "_PACKAGE", package)
    monkeypatch.setattr(jit, "_source", jit._source.__wrapped__)

    def folders():
        modules = "marglik.models.row_likelihood", "marglik.numerics.sparse_cholesky"
        return [jit.cache_folder.__wrapped__(module) for module in modules]

    before = folders()
    with (package / "models/families/poisson.py").open("a") as source:
        source.write("\n")
    after = folders()
    assert after[0] != before[0]
    assert after[1] == before[1]
