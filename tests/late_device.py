"""Stands in for `torch.cuda`'s streams and a copier's thread, with copies that happen as late as the code allows."""

import contextlib
import threading
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from common.freezing import copies


class LateStreams:
    """A thread's job starts only once something waits for it. Within it, a copy on a stream spoils its target, and
    reads its source only once something waits for its event. `sizes` has the bytes of each finished copy."""

    def __init__(self, monkeypatch):
        self.sizes, self._thread = [], threading.local()
        self._compute = _Stream(self.sizes)
        monkeypatch.setattr(copies, "streams_of", lambda device: self)
        monkeypatch.setattr(copies, "ThreadPoolExecutor", _Thread)

    def Stream(self, device):
        return _Stream(self.sizes)

    def Event(self):
        return _Event()

    def set_device(self, device):
        self._thread.device = device

    def current_stream(self, device):
        return self._compute

    @contextlib.contextmanager
    def stream(self, stream):
        assert stream.follows is self._compute, "a copy must wait for the work that was queued before it"
        assert hasattr(self._thread, "device"), "on leaving a stream, a thread returns to its device, at first GPU 0"
        with _Postponed(stream):
            yield


class _Postponed(TorchDispatchMode):
    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is torch.ops.aten.copy_.default
        self._stream.put(lambda: self._stream.sizes.append(args[0].copy_(args[1]).nbytes))
        return args[0].fill_(torch.nan if args[0].is_floating_point() else -1)


class _Queue:
    def __init__(self):
        self.jobs, self.added = [], 0

    def put(self, job):
        self.jobs.append(job)
        self.added += 1

    def finish(self, count):
        while self.added - len(self.jobs) < count:
            self.jobs.pop(0)()


class _Thread(_Queue):
    def __init__(self, *_):
        super().__init__()

    def submit(self, job):
        self.put(job)
        return SimpleNamespace(result=lambda count=self.added: self.finish(count))


class _Stream(_Queue):
    def __init__(self, sizes):
        super().__init__()
        self.sizes, self.follows = sizes, None

    def wait_event(self, event):
        self.follows = event.stream


class _Event:
    def record(self, stream):
        self.stream, self._count = stream, stream.added

    def synchronize(self):
        self.stream.finish(self._count)
