import os
import subprocess
import sys
from pathlib import Path


def test_the_guard_refuses_and_records_in_child_processes(tmp_path):
    # Only the audit event is raised: no look-up is made, whether or not the guard works.
    probe = "import sys; sys.audit('socket.getaddrinfo', 'sts.us-east-1.amazonaws.com', 443)"
    env = {**os.environ, "SM_LAUNCH_TEST_AWS_LOG": str(tmp_path / "log")}
    assert subprocess.run([sys.executable, "-c", probe], env=env, capture_output=True).returncode == 1
    assert "sts.us-east-1.amazonaws.com" in Path(tmp_path / "log").read_text()
