"""The floor: read the same inputs, write and fsync as many bytes, compute nothing.

`floor.py READS WRITES THREADS OUT FIRST OTHER…`, where READS and WRITES are `cached` or `direct`. The fastest way
depends on the machine, so several are timed. With no folder to read but OUT, it only reads that back.
"""

import ctypes
import mmap
import os
import sys
import threading

BLOCK = 1 << 20
FLAGS = {"cached": 0, "direct": os.O_DIRECT}
reads, writes, thread_count, out, *folders = sys.argv[1:]
sources = [os.open(f"{folder}/model.safetensors", os.O_RDONLY | FLAGS[reads]) for folder in folders or [out]]
sizes = [os.fstat(source).st_size for source in sources]
blocks = range(-(-sizes[0] // BLOCK))
if folders:
    os.mkdir(out)
    target = os.open(f"{out}/model.safetensors", os.O_WRONLY | os.O_CREAT | FLAGS[writes])
    os.posix_fallocate(target, 0, len(blocks) * BLOCK)
waiting = iter(blocks)
libc = ctypes.CDLL(None)


def copy():
    buffers = [mmap.mmap(-1, round(size / sizes[0]) * BLOCK, flags=mmap.MAP_PRIVATE) for size in sizes]
    for block in waiting:
        for source, buffer in zip(sources, buffers, strict=True):
            os.preadv(source, [buffer], block * len(buffer))
        if folders:
            os.pwrite(target, buffers[0], block * BLOCK)
        if folders and writes == "cached":
            libc.sync_file_range(target, ctypes.c_int64(block * BLOCK), ctypes.c_int64(BLOCK), 2)


threads = [threading.Thread(target=copy) for _ in range(int(thread_count))]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
if folders:
    os.fsync(target)
