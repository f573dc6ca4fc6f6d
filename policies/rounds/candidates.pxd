cdef enum Role:
    FIXED  # it runs, and this round cannot stop it
    WAITING
    MOVABLE  # it runs, and is placed afresh in this round
    DISPLACEABLE  # it runs, belongs to a later turn, and stays if room is left for it


cdef class Expectation:
    cdef public double left, work_done, sigma, brevity, ceiling, restart, speed_deviation
    cdef public bint known
    cdef public object sources, version
    cdef readonly double best_speed
    cdef double* speeds
    cdef const unsigned char* usable
    cdef object usable_array


cdef class RoundJob:
    cdef readonly object job
    cdef public Expectation expectation
    cdef readonly long long id
    cdef readonly int kind, nodes
    cdef readonly double amount, size, cpus, memory, submitted, limit
    cdef readonly bint resumable, is_part, needs_check
    cdef readonly tuple sites
    cdef int first_site
    cdef public double end, speed, revised_at, stoppable_from
    cdef public object placement_inputs
    cdef int booked_group  # where it was last booked, or -1

    # These hold for one round.
    cdef Role role
    cdef int position, earlier_booking  # the latter is `booked_group` as the round began
    cdef bint placed, stays, named
    cdef readonly double seconds_left, seconds_done

    cpdef double work_done_at(self, double now)
