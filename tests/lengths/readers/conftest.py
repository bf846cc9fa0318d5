import pytest

import jupyter_rnnprof as rp


@pytest.fixture
def read(tmp_path):
    def read(content, name="lengths.txt", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return rp.read_lengths(tmp_path / name, **options)

    return read
