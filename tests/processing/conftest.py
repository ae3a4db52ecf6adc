from functools import cache

import pytest

from keenvl import AutoProcessor
from tests.support.media import write_media
from tests.support.processor_files import write_processor_files


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    """The folder of sample files, and its manifest."""
    pytest.importorskip("av")
    folder = tmp_path_factory.mktemp("media")
    return folder, write_media(folder)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """From a family to the folder of its processor files, which tests must not change."""

    @cache
    def folder_of(family):
        folder = tmp_path_factory.mktemp(family)
        write_processor_files(family, folder)
        return folder

    return folder_of


@pytest.fixture(params=["ernie", "smolvlm", "qwen3_vl", "lightonocr"])
def family(request):
    return request.param


@pytest.fixture
def processor(files, family):
    return AutoProcessor.from_pretrained(files(family))


@pytest.fixture
def ernie(files):
    return AutoProcessor.from_pretrained(files("ernie"))


@pytest.fixture
def qwen(files):
    return AutoProcessor.from_pretrained(files("qwen3_vl"))
