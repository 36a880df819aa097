import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_dtensors_on_two_ranks(tmp_path):
    script = Path(__file__).with_name("sharded_ranks.py")
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
    ranks = [
        subprocess.Popen([sys.executable, script, rank, tmp_path / "store"], **options)
        for rank in "01"
    ]
    try:
        assert all(b"checked" in rank.communicate(timeout=300)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
