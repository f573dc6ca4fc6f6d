"""The jobs of a round, and what is expected of them."""

from libc.math cimport INFINITY
from libc.stdlib cimport free, realloc

KINDS = ("gpu", "fpga", "unit", "cpu")
"""Jobs compete for devices within these kinds. A unit is an NPU, or a group of cores that works as one device."""


def kind_of(request):
    return 0 if request.milligpus else 1 if request.fpgas else 2 if request.cpu_units or request.npus else 3


cdef class Expectation:
    """What is expected of a job, or of several like jobs that have not run. Work is in seconds at speed 1."""

    def __dealloc__(self):
        free(self.speeds)

    def set_speeds(self, list by_group, bytes usable):
        """`usable` has a byte for each site, which is 0 where the job could never run."""
        self.speeds = <double*>realloc(self.speeds, (len(by_group) + 1) * sizeof(double))
        if self.speeds == NULL:
            raise MemoryError
        self.best_speed = 0
        for group, speed in enumerate(by_group):
            self.speeds[group] = speed
            self.best_speed = max(self.best_speed, self.speeds[group])
        self.usable_array, self.usable = usable, usable


cdef class RoundJob:
    """A waiting or running job. Amounts are thousandths of its main device."""

    def __init__(self, job, Expectation expectation not None):
        request = job.request
        self.job, self.id, self.expectation = job, job.id, expectation
        self.kind, self.nodes, self.amount = kind_of(request), request.nodes, request.amount
        self.size = self.amount * self.nodes
        self.cpus = request.millicpus if self.kind != 3 else 0  # beside its main device
        self.memory, self.submitted = request.memory, job.submitted
        self.limit = INFINITY if job.limit is None else job.limit
        self.is_part = self.kind == 0 and self.amount < 1000
        # Stopping a part of a GPU rarely frees a whole one, so rounds leave such jobs alone.
        self.resumable = job.resumable and not self.is_part
        several_kinds = bool(request.milligpus) + bool(request.fpgas) + bool(request.cpu_units) > 1
        self.needs_check = several_kinds or request.bitstream is not None or (self.is_part and request.gpu_memory > 0)
        self.sites, self.first_site, self.booked_group = (), -1, -1

    cpdef double work_done_at(self, double now):
        """Of a running job."""
        return self.expectation.work_done + (now - self.revised_at) * self.speed

    def set_running(self, tuple sites):
        self.sites, self.first_site, self.role = sites, sites[0], FIXED
