from duetto.policies.rounds.candidates cimport RoundJob
from duetto.policies.rounds.timeline cimport CapacityTimeline


cdef enum Action:
    STAY  # on the sites where it runs
    START  # now, which for a running job is a move
    BOOK  # a later start, which this round's later jobs have to respect
    PASS  # wait with no booking


cdef struct Option:
    Action action
    int group
    int* sites
    double speed, deviation  # the job's speed there, and the uncertainty of the node's hidden speed
    double hidden_speed  # of its sites, on average
    double wait, seconds  # until it would start, and from then until it would end
    double displaced  # thousandths of a device that running jobs would lose
    double conflict  # seconds until a booking needs the room
    double idle  # thousandths of a device times seconds that would go unused until it starts
    double outlast  # seconds for which it would keep a node from becoming empty, times the share that it leaves free
    double leftover  # the share of its sites that would still be free
    int victim  # the position in the order of the first job that it would displace


cdef struct Group:
    int kind, first, count  # its sites are `members[first : first + count]`
    double size, price
    # These hold for one round.
    double room, fastest


cdef struct Keyed:
    double key
    int index


cdef void sort_keyed(Keyed* items, int count) noexcept


cdef class OptionFinder:
    cdef readonly CapacityTimeline timeline
    cdef Group* groups
    cdef readonly int group_count
    cdef Option* options
    cdef int count
    cdef int sites_with_room  # that the search for these options found
    cdef bint looks_ahead, has_fixed_jobs
    cdef public bint must_start  # a job that can start without delaying anyone is then offered no booking
    cdef object check
    cdef int* members
    cdef int* site_buffer
    cdef int* victims
    cdef int* rack_counts
    cdef Keyed* keyed

    cdef void reset(self) noexcept
    cdef bint could_start(self, RoundJob job) noexcept
    cdef int find(self, RoundJob job) except -1
    cdef int find_starts(self, RoundJob job) except -1
    cdef void forget_victim(self, int site) noexcept
    cdef Option* new_option(self, Action action, int group, RoundJob job) noexcept
    cdef int add_stay(self, RoundJob job) except -1
    cdef int add_start(self, RoundJob job, int group, double least_hidden_speed) except -1
    cdef int add_booking(self, RoundJob job, int group, double least_hidden_speed) except -1
    cdef int choose_sites(self, RoundJob job, int group, int found, int* sites) noexcept
    cdef int describe(self, RoundJob job, Option* option) except -1
    cdef double seconds_on(self, RoundJob job, int site) noexcept
    cdef int next_victim(self, int site) except -2
