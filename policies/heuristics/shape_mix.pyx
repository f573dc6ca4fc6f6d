"""The measure that fragmentation.py describes, for one mix of shapes."""

from libc.math cimport INFINITY, rint

import numpy as np

cdef long long WHOLE = 1000
cdef double TINY = 1e-9
cdef double STRANDED_SHARE = 0.3


cdef enum:  # the columns of a shape
    PART  # of each GPU
    GPUS
    CPUS
    MEMORY


cdef class ShapeMix:
    cdef const long long[:, ::1] shapes
    cdef const double[::1] weights
    cdef const unsigned char[:, ::1] suits
    cdef double gpus_per_cpu, gpus_per_byte
    cdef long long[::1] large, capacity  # by shape, on one site: the GPUs with room for its part, and their free sum

    def __init__(self, requests, counts, suits):
        """`suits` has a row for each site, which says whether each of the requests could ever run there."""
        rows = [(min(r.milligpus, WHOLE), -(-r.milligpus // WHOLE), r.millicpus, r.memory) for r in requests]
        shapes, counts = np.array(rows, np.int64).reshape(-1, 4), np.array(counts, np.float64)
        self.shapes, self.weights = shapes, counts / counts.sum()
        self.suits = np.ascontiguousarray(suits, np.uint8)
        gpus = counts @ (shapes[:, PART] * shapes[:, GPUS])
        self.gpus_per_cpu = gpus / (counts @ shapes[:, CPUS] + TINY**2)
        self.gpus_per_byte = gpus / (counts @ shapes[:, MEMORY] + TINY**2)
        self.large, self.capacity = np.zeros((2, len(rows)), np.int64)

    def growth(self, request, int site, tuple parts, long long cpus, long long memory):
        """The growth, and the best GPU for a part of one. The last three arguments say what is free on the node."""
        cdef long long taken = request.milligpus, total = 0, free
        cdef int shape, gpu, best = 0
        for shape in range(len(self.weights)):
            self.large[shape] = self.capacity[shape] = 0
        for free in parts:
            total += free
            for shape in range(len(self.weights) if free else 0):
                if free >= self.shapes[shape, PART]:
                    self.large[shape] += 1
                    self.capacity[shape] += free
        cdef double before = self.usable(site, 0, 0, 0, cpus, memory)
        before -= STRANDED_SHARE * self.stranded(total, cpus, memory)
        cpus, memory = cpus - request.millicpus, memory - request.memory
        before += STRANDED_SHARE * self.stranded(total - taken, cpus, memory) - taken
        if not 0 < taken < WHOLE:
            return before - self.usable(site, taken // WHOLE, WHOLE, 0, cpus, memory), 0
        cdef double growth, key, least = INFINITY, least_key = INFINITY
        for gpu, free in enumerate(parts):
            if free >= taken:
                growth = before - self.usable(site, 1, free, free - taken, cpus, memory)
                key = rint(growth * 1e6) / 1e6 + (free - taken) * 1e-10  # Ties go to the GPU with the least left.
                least = min(least, growth)
                if key < least_key:
                    best, least_key = gpu, key
        return least, best

    cdef double usable(
        self, int site, long long changed, long long free, long long left, long long cpus, long long memory
    ) noexcept:
        """The GPU capacity that a typical job could use, if `changed` GPUs that have `free` had only `left`."""
        cdef double expected = 0
        cdef bint fitted, fits
        cdef int shape
        for shape in range(len(self.weights)):
            if self.suits[site, shape] and cpus >= self.shapes[shape, CPUS] and memory >= self.shapes[shape, MEMORY]:
                fitted, fits = free >= self.shapes[shape, PART], left >= self.shapes[shape, PART]
                if self.large[shape] + changed * (fits - fitted) >= self.shapes[shape, GPUS]:
                    expected += self.weights[shape] * (self.capacity[shape] + changed * (fits * left - fitted * free))
        return expected

    cdef double stranded(self, long long gpus, long long cpus, long long memory) noexcept:
        """Free GPU capacity for which typical jobs would find no CPUs or memory."""
        return max(gpus - min((cpus + TINY) * self.gpus_per_cpu, (memory + TINY) * self.gpus_per_byte), 0)
