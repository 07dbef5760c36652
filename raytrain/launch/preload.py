"""The first import of each worker process on a private cluster."""

from raytrain.core.garbage import collect_rarely

collect_rarely()
