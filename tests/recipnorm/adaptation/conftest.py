import shutil

import pytest

from tests.recipnorm.adaptation.domain_files import write_domain


@pytest.fixture(scope="session")
def domains(tmp_path_factory):
    """Holds day, dusk and night. Tests must not change it."""
    root = tmp_path_factory.mktemp("domains")
    for name, light in {"day": 1.0, "dusk": 0.7, "night": 0.4}.items():
        write_domain(root / name, light)
    return root


@pytest.fixture
def root(domains, tmp_path):
    """A copy of `domains` to change."""
    return shutil.copytree(domains, tmp_path / "data")
