"""Tuning glibc's allocator for steps on a CPU."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel when they are freed, so each step would fault its pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # <malloc.h>
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def release_freed_memory() -> None:
    """Undoes `keep_freed_memory`, with the thresholds that glibc itself settles on in a program with large arrays."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mmap_max = -1, -3, -4  # <malloc.h>
        libc = ctypes.CDLL(None)
        for setting, value in {mmap_max: 65536, mmap_threshold: 32 << 20, trim_threshold: 64 << 20}.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
