"""The host's settings for a command whose threads prepare pictures while another runs the engine."""

import ctypes
import gc
import platform
import sys

import torch

# A thread gives up Python's lock with each call into PyTorch or Pillow, and by default waits up to 5 ms to get it back
# from one that is busy.
_SWITCH_SECONDS = 0.0005
_THREADS_A_PICTURE = 2
# glibc gives a picture's buffers back to the system, and faulting them in again takes a third of preprocessing. These
# are `mallopt`'s M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD.
_MALLOC_BYTES = {-1: 2**28, -2: 2**26, -3: 2**25}


def take_over_process(device: torch.device) -> None:
    """Settings of the whole process, which a library would leave alone."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    if device.type != "cpu":  # each worker would start a thread for every core, and these spin while they wait
        torch.set_num_threads(min(_THREADS_A_PICTURE, torch.get_num_threads()))
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_BYTES.items():
            ctypes.CDLL(None).mallopt(option, size)
    gc.freeze()  # a full collection of PyTorch's and transformers' objects would pause every stream
