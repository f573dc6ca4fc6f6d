from duetto.policies.rounds.candidates cimport RoundJob
from duetto.policies.rounds.options cimport Option
from duetto.policies.rounds.round cimport Round


cdef enum:
    JOB_WIDTH = 20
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
    double weight_behind, size_behind


cdef class AgentInputs:
    cdef Demand demands[KIND_COUNT]
    cdef double* worth
    cdef double* speed_behind
    cdef double* top_bids
    cdef int capacity, passed
    cdef double slowdown_weight, fee_weight, patience

    cdef int begin(self, Round round) except -1
    cdef void of_job(self, Round round, int row, float* out) noexcept
    cdef bint of_group(self, Round round, int group, float* out) noexcept
    cdef void of_options(self, Round round, int row, float* out) noexcept
    cdef double of_costs(self, Round round, RoundJob job, Option* option, float* out) noexcept
    cdef void of_resumable_start(self, Round round, int row, Option* option, float* out) noexcept
    cdef void pass_to(self, Round round, int position) noexcept
    cdef double weight(self, RoundJob job) noexcept
