"""Stands in for `torch.cuda`'s streams and events, with copies that finish as late as the code allows."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class LateStreams:
    """A copy on a side stream fills its target with NaN, and reads its source only once something waits for it."""

    def __init__(self):
        self.queue, self.finished, self.log = [], 0, []
        outer = self

        class Stream:
            def __init__(self, device=None):
                pass

            def wait_stream(self, other):
                outer.log.append("copies wait for compute")

            def wait_event(self, event):
                event.synchronize()

        class Event:
            position = 0

            def record(self, stream):
                self.position = outer.finished + len(outer.queue)

            def synchronize(self):
                while outer.finished < self.position:
                    target, source = outer.queue.pop(0)
                    target.copy_(source)
                    outer.finished += 1

        self.Stream, self.Event = Stream, Event

    def current_stream(self, device):
        return self.Stream()

    @contextlib.contextmanager
    def stream(self, stream):
        outer = self

        class Postponed(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                if op is not torch.ops.aten.copy_.default:
                    return op(*args, **(kwargs or {}))
                outer.queue.append(args[:2])
                outer.log.append(len(args[0]))
                return args[0].fill_(255)

        with Postponed():
            yield
