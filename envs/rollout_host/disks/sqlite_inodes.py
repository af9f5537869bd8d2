"""Tells SQLite that an open database has a new inode.

SQLite keeps a record for each file that the process has open, keyed by its device and inode. Once a
fork has its own copy of the file, that key is wrong: SQLite then calls the database read-only, and
a second connection does not see the first one's locks. So the key is rewritten in SQLite's memory.
The record is found by opening the file through SQLite's own file system interface (its VFS).
"""

import ctypes
import os
import struct
import sys
from ctypes import CFUNCTYPE, c_char_p, c_int, c_void_p
from functools import cache

_READ_MAIN_DATABASE = 0x101
# These are offsets in sqlite3_vfs, sqlite3_io_methods, unixFile and unixInodeInfo, on 64 bits.
_NAME, _OPEN, _CLOSE, _RECORD, _DESCRIPTOR, _REFERENCE_COUNT = 24, 40, 8, 16, 24, 48


class InodeRecord:
    """A handle on SQLite's record of a file, which must be closed.

    The constructor raises `OSError` if SQLite is not in use, or its structures are not as expected.
    """

    def __init__(self, path: str, status: os.stat_result) -> None:
        vfs = _find_vfs()
        # SQLite looks for parameters on both sides of a name.
        self._name = ctypes.create_string_buffer(bytes(8) + os.fsencode(path) + bytes(8))
        self._file = ctypes.create_string_buffer(1024)
        signature = CFUNCTYPE(c_int, c_void_p, c_void_p, c_char_p, c_int, c_void_p)
        open_file = signature(_pointer(vfs + _OPEN))
        name = ctypes.addressof(self._name) + 8
        if open_file(vfs, name, self._file, _READ_MAIN_DATABASE, None):
            raise OSError(f"SQLite cannot open {path}")
        self._address = _pointer(ctypes.addressof(self._file) + _RECORD)
        if _read_memory(self._address, 16) != _inode_key(status):
            self.close()
            raise OSError(f"SQLite's record of {path} was not found")

    def is_in_use(self) -> bool:
        """Return whether a connection of the `sqlite3` module has the file open."""
        return c_int.from_address(self._address + _REFERENCE_COUNT).value > 1

    def move_to(self, descriptor: int) -> None:
        """Rewrite the record's key to that of the file that is open under this descriptor."""
        ctypes.memmove(self._address, _inode_key(os.fstat(descriptor)), 16)
        # While the database is locked, SQLite keeps our descriptor for a later connection.
        if (ours := c_int.from_buffer(self._file, _DESCRIPTOR).value) != descriptor:
            os.dup2(descriptor, ours, inheritable=False)

    def close(self) -> None:
        methods = _pointer(ctypes.addressof(self._file))
        CFUNCTYPE(c_int, c_char_p)(_pointer(methods + _CLOSE))(self._file)


def is_database(descriptor: int) -> bool:
    try:
        return os.pread(descriptor, 16, 0) == b"SQLite format 3\0"
    except OSError:
        return False


@cache
def _find_vfs() -> int:
    """Return the VFS's address, read from a connection since Python may export no symbol of it."""
    if "_sqlite3" not in sys.modules or sys.maxsize < 2**32:
        raise OSError("the sqlite3 module is not in use")
    connection = sys.modules["_sqlite3"].Connection(":memory:")
    try:
        vfs = _pointer(_pointer(id(connection) + object.__basicsize__))
    finally:
        connection.close()
    if _read_memory(_pointer(vfs + _NAME), 5) != b"unix\0":
        raise OSError("SQLite does not use its usual file system interface")
    return vfs


def _inode_key(status: os.stat_result) -> bytes:
    return struct.pack("QQ", status.st_dev, status.st_ino)


def _pointer(address: int) -> int:
    return int.from_bytes(_read_memory(address, 8), sys.byteorder)


def _read_memory(address: int, size: int) -> bytes:
    """Read our own memory through a pipe, so that a wrong address is an error and not a crash."""
    reading, writing = os.pipe()
    try:
        os.write(writing, (ctypes.c_char * size).from_address(address))
        return os.read(reading, size)
    finally:
        os.close(reading)
        os.close(writing)
