import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples.published import fetch


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, with pip pointed at a folder that holds one wheel."""
    with zipfile.ZipFile(tmp_path / "sample-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            "sample-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n"
        )
        wheel.writestr("sample-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        for folder in ("a", "b"):
            wheel.writestr(f"sample/{folder}/data.txt", folder)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return tmp_path / "cache"


def test_racing_callers_get_the_file_and_later_ones_need_no_index(cache):
    with ThreadPoolExecutor(2) as pool:
        paths = list(pool.map(lambda _: fetch("sample==1.0", "a/data.txt", cache), range(2)))
    assert [path.read_text() for path in paths] == ["a", "a"]
    next(cache.parent.glob("*.whl")).unlink()
    assert fetch("sample==1.0", "b/data.txt", cache).read_text() == "b"
    with pytest.raises(ValueError, match="must name one file"):
        fetch("sample==1.0", "data.txt", cache)


def test_failed_download_says_so(cache):
    with pytest.raises(OSError, match=r"could not download sample==2\.0"):
        fetch("sample==2.0", "data.txt", cache)
