from duetto.policies.rounds.candidates cimport RoundJob


cdef class SiblingGroup:
    cdef int members, ended
    cdef double last_submitted, ended_logs
    # These hold for one round, and are sums over the members that have not ended.
    cdef double weight, logs


cdef class Siblings:
    cdef dict latest, groups

    cdef int begin(self, list jobs, const double* least) except -1
    cdef double log_ratio(self, RoundJob job, double least) except? -1
