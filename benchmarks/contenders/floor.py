"""The floor: read the same inputs, write and fsync as many bytes, compute nothing.

`floor.py direct|cached THREADS OUT FIRST OTHER…`. The fastest way depends on the machine, so several are timed.
"""

import ctypes
import mmap
import os
import sys
import threading

BLOCK = 1 << 20
way, thread_count, out, *folders = sys.argv[1:]
sources = [os.open(f"{folder}/model.safetensors", os.O_RDONLY) for folder in folders]
sizes = [os.fstat(source).st_size for source in sources]
os.mkdir(out)
target = os.open(f"{out}/model.safetensors", os.O_WRONLY | os.O_CREAT | (os.O_DIRECT if way == "direct" else 0))
blocks = range(-(-sizes[0] // BLOCK))
os.posix_fallocate(target, 0, len(blocks) * BLOCK)
waiting = iter(blocks)
libc = ctypes.CDLL(None)


def copy():
    buffers = [mmap.mmap(-1, round(size / sizes[0]) * BLOCK, flags=mmap.MAP_PRIVATE) for size in sizes]
    for block in waiting:
        for source, buffer in zip(sources, buffers, strict=True):
            os.preadv(source, [buffer], block * len(buffer))
        os.pwrite(target, buffers[0], block * BLOCK)
        if way == "cached":
            libc.sync_file_range(target, ctypes.c_int64(block * BLOCK), ctypes.c_int64(BLOCK), 2)


threads = [threading.Thread(target=copy) for _ in range(int(thread_count))]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
os.fsync(target)
