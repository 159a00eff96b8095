"""Runs a command with a network of its own, which has only loopback, and as a made-up user.

As root, sshd would want an account and a folder on the system.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

REFUSED = 77
_SET_FLAGS, _UP = 0x8914, 0x41


def enter(home):
    user, group = os.geteuid(), os.getegid()
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNET | os.CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"1000 {user} 1")
    Path("/proc/self/gid_map").write_text(f"1000 {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    (accounts := Path(home, "passwd")).write_text(f"tester:x:1000:1000::{home}:/bin/sh\n")
    namespaces._mount(str(accounts), "/etc/passwd", None, namespaces._BIND)


if __name__ == "__main__":
    from max_evol.tools.executors import namespaces

    with tempfile.TemporaryDirectory() as home:
        try:
            enter(home)
        except (OSError, AttributeError) as error:
            print(error)
            sys.exit(REFUSED)
        variables = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        variables |= {"HOME": home, "USER": "tester", "LOGNAME": "tester", "ISOLATED": "1"}
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
        sys.exit(subprocess.run(sys.argv[1:], env=variables).returncode)
