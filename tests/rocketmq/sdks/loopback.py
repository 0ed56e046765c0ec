"""Runs a program of the Python SDK: python loopback.py PROGRAM [ARGUMENT...]

To learn its own address, the SDK points a UDP socket at a public name server. Tests keep to this
machine, so the answer is filled in beforehand.
"""

import runpy
import sys

from rocketmq.v5.util import Misc

assert Misc._Misc__LOCAL_IP is None
Misc._Misc__LOCAL_IP = "127.0.0.1"
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
