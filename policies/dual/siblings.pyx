"""What jobs that were submitted together say about each other's length, when none of them has an estimate.

Siblings are resumable jobs with one user and one request, each submitted soon after the last. Those that still run
count too: going by ended jobs alone would make every group look short.
"""

from libc.math cimport exp, log

from duetto.policies.rounds.candidates cimport RoundJob

cdef double LONGEST_GAP = 600  # seconds between two submissions
cdef int MOST_MEMBERS = 16  # a long series of submissions drifts, so it is cut into groups
cdef int MOST_OPEN_GROUPS = 4096
cdef double ENDED_SHARE = 1.0 / 6  # of `least`; an ended job's length is a fact, so it needs a smaller floor


cdef class SiblingGroup:
    pass


cdef inline double evidence(RoundJob job, double least) noexcept:
    """A job that has hardly run says nothing."""
    return job.seconds_done / (job.seconds_done + least)


cdef inline double log_length(RoundJob job, double least) noexcept:
    """A job that has not ended is taken to be half done."""
    return log(2 * job.seconds_done + least)


cdef class Siblings:
    def __init__(self):
        self.latest, self.groups = {}, {}  # by user and request, and by job

    def note_arrival(self, RoundJob job not None):
        if not job.resumable or job.expectation.known or job.id in self.groups:
            return
        if len(self.latest) > MOST_OPEN_GROUPS:
            self.latest.clear()
        key = (job.job.user, job.job.request)
        cdef SiblingGroup group = self.latest.get(key)
        if group is None or group.members == MOST_MEMBERS or job.submitted - group.last_submitted > LONGEST_GAP:
            group = self.latest[key] = SiblingGroup()
        group.members += 1
        group.last_submitted = job.submitted
        self.groups[job.id] = group

    def note_end(self, job_id, seconds=None):
        """`seconds` is its length on its best model, if it ran to its end."""
        cdef SiblingGroup group = self.groups.pop(job_id, None)
        if group is not None and seconds is not None:
            group.ended += 1
            group.ended_logs += log(max(seconds, 1))

    cdef int begin(self, list jobs, const double* least) except -1:
        """`least` has, for each kind of device, the length that a job which has not run is taken to have."""
        cdef RoundJob job
        cdef SiblingGroup group
        cdef list members = [(job, self.groups[job.id]) for job in jobs if job.id in self.groups] if self.groups else []
        for job, group in members:
            group.weight = group.logs = 0
        for job, group in members:
            group.weight += evidence(job, least[job.kind])
            group.logs += evidence(job, least[job.kind]) * log_length(job, least[job.kind])
        return 0

    cdef double log_ratio(self, RoundJob job, double least) except? -1:
        """Of its siblings' length to what its own work so far suggests. It is drawn towards 0 while they say little."""
        cdef SiblingGroup group = self.groups.get(job.id)
        if group is None:
            return 0
        cdef double own = evidence(job, least)
        cdef double weight = group.weight - own + group.ended, logs = group.logs - own * log_length(job, least)
        if group.ended:
            logs += group.ended * log(max(exp(group.ended_logs / group.ended), job.seconds_done) + ENDED_SHARE * least)
        return (logs - weight * log(job.seconds_done + least)) / (weight + 1)
