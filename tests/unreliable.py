"""A device that is as awkward as a real one is allowed to be."""

from contextlib import contextmanager


@contextmanager
def late_copies(model, monkeypatch, late=True):
    """Draw `late` too: a late copy shows a missing wait, and a prompt one shows a copy that starts too soon."""
    with monkeypatch.context() as patch:
        patch.setattr(model, "device", Unreliable(model.device) if late else model.device)
        yield


class Unreliable:
    """Copies land only when they are waited for, and host memory is refused while `refusing`."""

    def __init__(self, device):
        self.device, self.queue, self.outs, self.refusing = device, [], 0, False

    def __getattr__(self, name):
        return getattr(self.device, name)

    def host_memory(self, size):
        if self.refusing:
            raise MemoryError
        return self.device.host_memory(size)

    def copy_in(self, target, source):
        self.queue.append((self.device.copy_in, target, source))

    def gatherer(self, runs):
        return lambda *arguments: self.queue.append((self.device.gatherer(runs), *arguments))

    def copy_out(self, target, source):
        self.outs += 1
        self.queue.append((self.device.copy_out, target, source))

    def await_copies(self):
        while self.queue:
            copy, *arguments = self.queue.pop(0)
            copy(*arguments)
        self.device.await_copies()

    def synchronize(self):
        self.await_copies()
        self.device.synchronize()
