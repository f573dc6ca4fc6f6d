from duetto.policies.rounds.candidates cimport RoundJob


cdef struct SiteState:
    int node, group, rack
    double size, hidden_speed, deviation, accelerators_per_cpu
    double fragments, largest_fragment  # free thousandths of devices that are partly in use
    double first_end, last_end  # of its running jobs
    # These hold for one round.
    double room  # free now, if every job that may be stopped and has not been placed were stopped
    double unplaced  # what those jobs hold
    double stranded, largest_part  # the fragments, as the round's starts leave them
    double drained  # seconds until its last job or booking ends


cdef struct NodeState:
    int first_site, columns  # a column for each of its sites, the first being its CPUs, and one for memory
    double free_memory
    bint ends_changed
    # These hold for one round.
    double memory_room, unplaced_memory
    bint reserved, built
    int steps, capacity
    double* rows  # for each step, the seconds from now at which it begins, and what is free in each column


cdef class CapacityTimeline:
    cdef SiteState* sites
    cdef NodeState* nodes
    cdef readonly int site_count, node_count
    cdef list runs
    cdef double now

    cdef int reset(self, double now, const long long[::1] free) except -1
    cdef void count_as_unplaced(self, RoundJob job, double sign) noexcept
    cdef bint has_room(self, RoundJob job, int site) noexcept
    cdef double shared_seconds(self, RoundJob job) noexcept
    cdef double displaced(self, RoundJob job, int site) noexcept
    cdef int take(self, RoundJob job, int site, double seconds) except -1
    cdef int book(self, RoundJob job, int site, double start, double seconds) except -1
    cdef double first_conflict(self, RoundJob job, int site) except -1
    cdef double earliest_start(self, RoundJob job, int site, double seconds, double* idle) except -1
    cdef double rough_start(self, RoundJob job, int site) noexcept
    cdef NodeState* built(self, int node) except NULL
    cdef int split_at(self, NodeState* node, double time) except -1
