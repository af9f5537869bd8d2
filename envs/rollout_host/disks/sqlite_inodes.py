"""Tells SQLite that an open database has a new inode.

SQLite keeps one record for each file that the process has open, under its device and inode. If the
path leads to another inode it calls the database read-only, and a second connection would not see
the first one's locks. Opening the file through SQLite's own file system interface finds the record.
"""

import ctypes
import os
import struct
import sys
from ctypes import CFUNCTYPE, c_char_p, c_int, c_void_p
from functools import cache

_READ_MAIN_DATABASE = 0x101
# These are offsets in sqlite3_vfs, sqlite3_io_methods, unixFile and unixInodeInfo, on 64 bits.
_NAME, _OPEN, _CLOSE, _RECORD, _DESCRIPTOR, _USERS = 24, 40, 8, 16, 24, 48


class Record:
    """Raises `OSError` if SQLite's structures are not as expected. It must be closed."""

    def __init__(self, path: str, found: os.stat_result) -> None:
        system = _file_system()
        # SQLite looks for parameters on both sides of a name.
        self._name = ctypes.create_string_buffer(bytes(8) + os.fsencode(path) + bytes(8))
        self._file = ctypes.create_string_buffer(1024)
        opens = CFUNCTYPE(c_int, c_void_p, c_void_p, c_char_p, c_int, c_void_p)
        name = ctypes.addressof(self._name) + 8
        if opens(_pointer(system + _OPEN))(system, name, self._file, _READ_MAIN_DATABASE, None):
            raise OSError(f"SQLite cannot open {path}")
        self._address = _pointer(ctypes.addressof(self._file) + _RECORD)
        if _read(self._address, 16) != _key(found):
            self.close()
            raise OSError(f"SQLite's record of {path} was not found")

    def is_in_use(self) -> bool:
        """Say whether a connection of the `sqlite3` module has the file open."""
        return c_int.from_address(self._address + _USERS).value > 1

    def move_to(self, number: int) -> None:
        """Make it the record of the file that is open under this descriptor."""
        ctypes.memmove(self._address, _key(os.fstat(number)), 16)
        # While the database is locked, SQLite keeps our descriptor for a later connection.
        if (ours := c_int.from_buffer(self._file, _DESCRIPTOR).value) != number:
            os.dup2(number, ours, inheritable=False)

    def close(self) -> None:
        methods = _pointer(ctypes.addressof(self._file))
        CFUNCTYPE(c_int, c_char_p)(_pointer(methods + _CLOSE))(self._file)


def is_database(number: int) -> bool:
    try:
        return os.pread(number, 16, 0) == b"SQLite format 3\0"
    except OSError:
        return False


@cache
def _file_system() -> int:
    """Find it from a connection, since a Python with SQLite built in may export no symbol of it."""
    if "_sqlite3" not in sys.modules or sys.maxsize < 2**32:
        raise OSError("the sqlite3 module is not in use")
    connection = sys.modules["_sqlite3"].Connection(":memory:")
    try:
        system = _pointer(_pointer(id(connection) + object.__basicsize__))
    finally:
        connection.close()
    if _read(_pointer(system + _NAME), 5) != b"unix\0":
        raise OSError("SQLite does not use its usual file system interface")
    return system


def _key(found: os.stat_result) -> bytes:
    return struct.pack("QQ", found.st_dev, found.st_ino)


def _pointer(address: int) -> int:
    return int.from_bytes(_read(address, 8), sys.byteorder)


def _read(address: int, size: int) -> bytes:
    """Read our own memory through a pipe, so that a wrong address is an error and not a crash."""
    reading, writing = os.pipe()
    try:
        os.write(writing, (ctypes.c_char * size).from_address(address))
        return os.read(reading, size)
    finally:
        os.close(reading)
        os.close(writing)
