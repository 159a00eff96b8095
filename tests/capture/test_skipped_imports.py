"""A package whose imports fail, where the kernel does not need them."""

import pytest

from max_evol.failure import FailureError
from tests.capture.forms import KERNEL, X


def test_an_import_that_is_not_needed_can_be_skipped(port, write, tmp_path):
    (tmp_path / "needy").mkdir()
    (tmp_path / "needy/__init__.py").write_text(
        "from needy_cuda.ops import Base, fused, wrap\n"
        "class Layer(Base): pass\n"
        "@wrap(1)\ndef other(x: Base | None): pass\n"
    )
    uses = "from . import fused\ndef slow(x):\n    return scaled(fused(x))\n"
    path = write(KERNEL, uses, name="needy/ops.py")
    with pytest.raises(FailureError, match=r"__init__.py:1: .* --skip-import needy_cuda"):
        port(f"{path}:scaled", "f32[20]")
    assert (port(f"{path}:scaled", "f32[20]", skip_imports=["needy_cuda"]).scaled(X) == 2 * X).all()
    with pytest.raises(FailureError, match=r"needy_cuda\.ops\.fused is needed"):
        port(f"{path}:slow", "f32[20]", skip_imports=["needy_cuda"])


def test_a_packages_init_can_be_skipped_and_its_modules_kept(port, write, tmp_path):
    (tmp_path / "fussy").mkdir()
    (tmp_path / "fussy/__init__.py").write_text("raise OSError('no driver')")
    (tmp_path / "fussy/sizes.py").write_text("SCALE = 3.0")
    uses = "from . import sizes, _C\ndef tripled(x):\n    return scaled(x, sizes.SCALE)\n"
    source = f"{write(KERNEL, uses, name='fussy/ops.py')}:tripled"
    with pytest.raises(FailureError, match=r"no driver. .* --skip-import fussy.__init__$"):
        port(source, "f32[20]")
    assert (port(source, "f32[20]", skip_imports=["fussy.__init__"]).tripled(X) == 3 * X).all()
