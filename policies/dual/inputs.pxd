from duetto.policies.dual.siblings cimport Siblings
from duetto.policies.rounds.candidates cimport RoundJob
from duetto.policies.rounds.options cimport Option
from duetto.policies.rounds.round cimport Round


cdef enum:
    JOB_WIDTH = 21
    GROUP_WIDTH = 5
    OPTION_WIDTH = 33
    KIND_COUNT = 4


cdef struct Demand:
    # Moving averages over the arrivals for one kind of device. Times are seconds on a job's best model.
    int arrivals
    double seconds, log_seconds, work, log_size, wide, weight
    double recent, lasting, last_arrival  # arrivals within about one and ten mean run times, as of the last
    # These hold for one round.
    int jobs
    double size, capacity, room, load, expected, mean_price, top_bid_price
    double weight_behind, size_behind, booked_behind


cdef struct Coefficients:  # coefficients.py has their starting values
    # A job's area is its length times powers of these: its size; the least capacity that it can do with; and, for a
    # part of a GPU, what it keeps from other jobs over its own size.
    double area_size, area_capacity, area_part
    # An option's total cost is its run time and fee, plus these prices.
    double wait, idle, outlast, overrun
    double doubt  # how the price of a wait grows with the doubt about run times
    double queue, arrivals  # of the capacity that it denies to the jobs behind it, and to those to come
    double contention  # how far the former follows the jobs that the last round booked on that model
    double recent  # the weight of recent arrivals in the latter
    double long_run  # the exponent of its length in the latter
    double worth  # the exponent of a device's worth in both
    # A bid is a product of powers of a job's length, its size and the least capacity that it can do with.
    double known_length, known_size, known_capacity
    double unknown_level, unknown_length, unknown_size, unknown_capacity
    double least_length  # added to the work done, which stands in for an unknown length; a share of the usual length
    double siblings  # how far that length follows those of the jobs that were submitted with it
    double known_staying, unknown_staying  # a job bids this share more for the model that it runs on
    double restart  # and more still if a restart is long beside its time left


cdef class AgentInputs:
    cdef Demand demands[KIND_COUNT]
    cdef double* worth
    cdef double* speed_behind
    cdef double* booked_behind
    cdef double* top_bids
    cdef Coefficients coefficients
    cdef readonly Siblings siblings
    cdef int capacity, passed
    cdef double slowdown_weight, fee_weight, patience

    cdef int begin(self, Round round) except -1
    cdef int make_bids(self, Round round) except -1
    cdef double least_capacity(self, Round round, RoundJob job) noexcept
    cdef double taken_over_asked(self, Round round, RoundJob job) noexcept
    cdef void of_job(self, Round round, int row, float* out) noexcept
    cdef bint of_group(self, Round round, int group, float* out) noexcept
    cdef void of_options(self, Round round, int row, float* out) noexcept
    cdef double of_costs(self, Round round, RoundJob job, Option* option, float* out) noexcept
    cdef void of_resumable_start(self, Round round, int row, Option* option, float* out) noexcept
    cdef void pass_to(self, Round round, int position) noexcept
    cdef double weight(self, RoundJob job) noexcept
