import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A handful of drawn images in the benchmark's layout."""
    from gnas.data.scenes import write_scenes

    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, train=6, test=3)
    return root


@pytest.fixture
def data(scenes, monkeypatch):
    """Makes `scenes` the data that commands find."""
    monkeypatch.setenv("DETECTRON2_DATASETS", str(scenes))
    return scenes


@pytest.fixture(scope="session")
def finished_run(scenes, tmp_path_factory):
    """The folder of a three-step G-NAS run on `scenes`. Tests must not change it."""
    from tests.commands import train

    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETECTRON2_DATASETS", str(scenes))
        assert train(folder) == 0
    return folder
