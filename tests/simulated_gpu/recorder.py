"""A log of what the device is asked to do, for tests of counts, bytes, overlap and memory."""

from . import driver, order
from .memory import device


class Recorder:
    """Logs a ``with`` block. ``entries`` has each ``order.Entry`` in the order of the calls.

    ``peak_bytes`` includes what was allocated before, which is ``start_bytes``. Sizes are rounded
    up to 512 bytes, as CUDA's allocator does.
    """

    def __enter__(self):
        driver.collect()
        self.entries = []
        self.start_bytes = self.peak_bytes = device.allocated
        order.logs.append(self.entries)
        device.on_growth.append(self._note_growth)
        return self

    def __exit__(self, *error):
        order.logs[:] = [log for log in order.logs if log is not self.entries]
        device.on_growth.remove(self._note_growth)

    def _note_growth(self, allocated):
        self.peak_bytes = max(self.peak_bytes, allocated)

    def _of(self, *kinds):
        return [entry for entry in self.entries if entry.kind in kinds]

    operations = property(lambda self: self._of("kernel", "copy", "collective"))
    kernels = property(lambda self: self._of("kernel"))
    copies = property(lambda self: self._of("copy"))
    collectives = property(lambda self: self._of("collective"))
    waits = property(lambda self: self._of("wait"))
    syncs = property(lambda self: self._of("sync"))

    def beside(self, entry, among=None):
        """The kernels, or those of ``among``, that may run at the same time as ``entry``."""
        others = self.kernels if among is None else among
        return [o for o in others if not (o is entry or o.precedes(entry) or entry.precedes(o))]

    def __str__(self):
        return "\n".join(f"{e.kind:10} {e} {e.bytes or ''}" for e in self.entries)
