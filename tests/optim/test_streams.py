"""Ordering between streams, with stand-in streams that track what each has waited for."""

import contextlib
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fp8_distopt as fd
from fp8_distopt.comm.native import NativeTransport
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.streams import StreamFence
from tests import internals
from tests.replay import tensors_in


class Stream(contextlib.AbstractContextManager):
    def __init__(self):
        self.after = set()  # the accesses that anything queued now will follow

    def wait_stream(self, other):
        self.after |= other.after

    def __exit__(self, *_):
        pass


class RaceDetector(TorchDispatchMode):
    """Reports an access to a watched buffer that is not ordered after the one before it."""

    def __init__(self):
        super().__init__()
        self.current, self.last_access, self.races = Stream(), {}, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.access(self.current, func, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def access(self, stream, what, tensors):
        for key in {
            tensor.untyped_storage()._cdata for tensor in tensors_in(tensors)
        } & self.last_access.keys():
            if self.last_access[key] is not None and self.last_access[key] not in stream.after:
                self.races.append(what)
            self.last_access[key] = token = object()
            stream.after.add(token)


class StreamTransport(NativeTransport):
    """As NCCL: a collective follows the stream that starts it, and only a stream that waits follows it."""

    def __init__(self, detector):
        super().__init__(torch.distributed.group.WORLD)
        self.detector = detector

    def reduce_scatter(self, buffer):
        own = Stream()
        own.wait_stream(self.detector.current)
        self.detector.access(own, "collective", buffer)
        return mock.Mock(wait=lambda: self.detector.current.wait_stream(own))

    all_gather = reduce_scatter


def find_races(fenced):
    detector = RaceDetector()
    main, streams = detector.current, [Stream() for _ in range(3)]
    model = nn.ParameterList(nn.Parameter(torch.ones(300)) for _ in streams)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(devices, "current_stream", lambda device: detector.current))
        if not fenced:
            stack.enter_context(mock.patch.object(StreamFence, "wait_for_last_stream"))
        optimizer = fd.DistributedAdam(
            model.parameters(), model=model, kernels="torch", transport=StreamTransport(detector)
        )
        (bucket,) = internals.buckets(optimizer)
        detector.last_access = {
            buffer.untyped_storage()._cdata: None for buffer in (bucket.grads, bucket.weights.buffer)
        }
        stack.enter_context(detector)
        for _ in range(3):
            for number, stream in enumerate(streams):
                detector.current = stream
                with optimizer.no_sync() if number == 0 else contextlib.nullcontext():
                    model[number].sum().backward()
            detector.current = main
            optimizer.step()
    return len(detector.races)


def test_buckets_are_ordered_against_every_stream_that_touches_them(ranks):
    assert ranks.run(1, find_races, fenced=True) == [0]
    assert ranks.run(1, find_races, fenced=False) > [0]
