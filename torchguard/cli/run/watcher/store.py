"""Trades statuses with the job's other machines, through the TCPStore that its ranks already use.

The watcher speaks the store's protocol itself. torch's client would cost 300 MB here, and in a rank it would be silent
just when it matters: while that rank holds the GIL, and once it is dead.
"""

from __future__ import annotations

import dataclasses
import json
import socket
import struct
from typing import Sequence

from .status import ProcessStatus

_VALIDATE, _SET, _GET, _ADD, _CHECK = 0, 1, 3, 4, 5  # as in torch's TCPStoreBackend.hpp
_MAGIC, _READY = 0x3C85F7CE, b"\0"
_SECONDS_FOR_AN_ANSWER = 2
_SECONDS_AFTER_SILENCE = 60
_MACHINES = "machines"


class StoreClient:
    def __init__(self, address: tuple[str, int]) -> None:
        self._socket = socket.create_connection(address, _SECONDS_FOR_AN_ANSWER)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._answers = self._socket.makefile("rb")
        self._socket.sendall(struct.pack("=BI", _VALIDATE, _MAGIC))

    def _ask(self, query: int, key: str, before: bytes = b"", after: bytes = b"") -> None:
        self._socket.sendall(bytes([query]) + before + _sized(f"/torchguard/{key}".encode()) + after)

    def _number(self) -> int:
        return int(struct.unpack("=q", self._answers.read(8))[0])

    def set(self, key: str, value: bytes) -> None:
        self._ask(_SET, key, after=_sized(value))

    def add(self, key: str, count: int) -> int:
        self._ask(_ADD, key, after=struct.pack("=q", count))
        return self._number()

    def get(self, key: str) -> bytes | None:
        self._ask(_CHECK, key, before=struct.pack("=Q", 1))
        if self._answers.read(1) != _READY:
            return None
        self._ask(_GET, key)
        return self._answers.read(self._number())

    def close(self) -> None:
        self._answers.close()
        self._socket.close()


def _sized(data: bytes) -> bytes:
    return struct.pack("=Q", len(data)) + data


class OtherMachines:
    def __init__(self, address: tuple[str, int], since: float) -> None:
        """`since`: when this machine's ranks began. What was posted before is of an earlier attempt."""
        self.address, self.since = address, since
        self.statuses: list[ProcessStatus] = []
        self._client: StoreClient | None = None
        self._number = 0
        self._not_before = 0.0

    def trade(self, own: Sequence[ProcessStatus], now: float, reads: bool) -> None:
        if now < self._not_before:
            return
        try:
            client = self._client = self._client or StoreClient(self.address)
            self._number = self._number or client.add(_MACHINES, 1)
            post = {"time": now, "processes": list(map(dataclasses.asdict, own))}
            client.set(str(self._number), json.dumps(post).encode())
            count = client.add(_MACHINES, 0)
            if reads:
                posts = (client.get(str(number)) for number in range(1, count + 1) if number != self._number)
                self.statuses = [each for post in posts if post for each in self._parse(post)]
        except (OSError, struct.error, ValueError, TypeError) as error:
            self.close()
            # Once the store has gone, its port may come to be somebody else's.
            self._not_before = now + (_SECONDS_AFTER_SILENCE if isinstance(error, socket.timeout) else float("inf"))

    def _parse(self, text: bytes) -> list[ProcessStatus]:
        post, remote = json.loads(text), {"is_remote": True, "is_first": False}
        return [ProcessStatus(**{**each, **remote}) for each in post["processes"]] if post["time"] > self.since else []

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = None
