import subprocess
import sys

PROGRAM = """
import contextlib, mmap, psutil
from rollout_host import huge_pages

def advise(name):
    with contextlib.suppress(AttributeError, OSError):
        sparse.madvise(getattr(mmap, name))

sparse = mmap.mmap(-1, 2**28, mmap.MAP_PRIVATE)
advise("MADV_NOHUGEPAGE")
sparse[:: 2**21] = b"x" * 128
advise("MADV_HUGEPAGE")
dense, before = bytearray(b"ab" * 2**22), psutil.Process().memory_info().rss
huge_pages.collapse()
print(psutil.Process().memory_info().rss - before < 2**26, dense.count(b"ab") == 2**22)
"""


def test_collapsing_memory_changes_no_content_and_fills_no_sparse_memory():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "True True\n"
