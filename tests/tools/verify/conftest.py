import pytest

from tests.tools.verify.rig import Rig


@pytest.fixture(scope="package")
def rig(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("verify"))
    yield rig
    rig.close()
