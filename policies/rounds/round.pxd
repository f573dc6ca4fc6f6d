from duetto.policies.rounds.candidates cimport RoundJob
from duetto.policies.rounds.options cimport Keyed, Option, OptionFinder
from duetto.policies.rounds.timeline cimport CapacityTimeline


cdef class Round:
    cdef readonly CapacityTimeline timeline
    cdef readonly OptionFinder finder
    cdef readonly list jobs
    cdef readonly double now, wake_at
    cdef readonly int bookings, stops
    cdef readonly bint has_other_sites  # some start of the plan may also have room on a site that was not chosen
    cdef list unseen  # by kind, the number of waiting jobs that are not among `jobs`
    cdef Keyed* order
    cdef double* bids
    cdef double* prices
    cdef int capacity
    cdef list running, changes
    cdef object refresh
    cdef dict versions

    cdef int enter(self, RoundJob job) except -1
    cdef int place_all(self, Scorer scorer, list displaceable) except -1
    cdef int carry_out(self, RoundJob job, Option* option) except -1
    cdef list as_proposals(self)
    cdef void find_prices(self) noexcept


cdef class Scorer:
    cdef int order(self, Round round) except -1
    cdef int choose(self, Round round, int row) except -2
    cdef int finish(self, Round round, int placed) except -1
