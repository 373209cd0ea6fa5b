"""For the kernel lessons: a watcher of memory in the simulator, and the exercises' checks."""
