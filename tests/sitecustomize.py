"""Python runs this in each process that a test starts, Ray's workers included.

Those live for seconds, and would spend half of them collecting garbage among torch's and Ray's modules.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
