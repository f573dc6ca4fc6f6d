"""One round: a scorer puts the jobs in order, and then chooses one of each job's options."""

from libc.math cimport INFINITY
from libc.stdlib cimport free, realloc

import numpy as np

from duetto.policies.rounds.candidates cimport DISPLACEABLE, FIXED, MOVABLE, WAITING, RoundJob, Expectation
from duetto.policies.rounds.options cimport BOOK, PASS, START, STAY, Keyed, Option, OptionFinder, sort_keyed
from duetto.policies.rounds.timeline cimport CapacityTimeline

cdef double LEAST_SECONDS = 1e-3
cdef int PRICE_SWEEPS = 16
cdef double PRICE_TOLERANCE = 0.01
cdef double JUST_ABOVE = 1.000001  # so that the first job that does not fit prefers to go elsewhere


cdef class Scorer:
    """The part of a policy that decides."""

    cdef int order(self, Round round) except -1:
        """Set `round.order[row].key` for each of `round.jobs`. The lowest goes first."""
        raise NotImplementedError

    cdef int choose(self, Round round, int row) except -2:
        """One of `round.finder.options`, of which there is at least one, for the job in this row of `round.jobs`."""
        raise NotImplementedError

    cdef int finish(self, Round round, int placed) except -1:
        """Called when the first `placed` jobs have had their turn, and none of the rest could start."""
        return 0


cdef class TableScorer(Scorer):
    """For rules that can score a whole round in advance."""

    cdef object score
    cdef const double[:, ::1] by_group
    cdef const double[::1] for_staying

    def __init__(self, score):
        """`score(round)` gives each job's sort key, its score for each group, and its score for staying where it is."""
        self.score = score

    cdef int order(self, Round round) except -1:
        cdef const double[::1] keys
        keys, self.by_group, self.for_staying = self.score(round)
        cdef int row
        for row in range(len(round.jobs)):
            round.order[row].key = keys[row]
        return 0

    cdef int choose(self, Round round, int row) except -2:
        cdef int at, best = 0
        cdef double score, highest = -INFINITY
        for at in range(round.finder.count):
            if round.finder.options[at].action == STAY:
                score = self.for_staying[row]
            else:
                score = self.by_group[row, round.finder.options[at].group]
            if score > highest:
                best, highest = at, score
        return best


cdef class Round:
    def __init__(self, OptionFinder finder not None, dict versions, refresh):
        """`refresh(candidate)` is called when the sum of `versions` over its expectation's sources has changed."""
        self.finder, self.timeline, self.versions, self.refresh = finder, finder.timeline, versions, refresh
        self.jobs, self.running = [], []

    def __dealloc__(self):
        free(self.order)
        free(self.bids)
        free(self.prices)

    def plan(self, Scorer scorer not None, double now, const long long[::1] free, list waiting, list movable,
             list displaceable, list reservations, list all_waiting, bint has_fixed_jobs):
        """The starts and moves, each as a job, its sites, and the ids to stop first, or None if it can start at once.

        `reservations` are the core's, as a candidate, its sites, and its start or None. `all_waiting` counts the
        waiting jobs of each kind, whether or not they are candidates.
        """
        cdef RoundJob job
        cdef int site
        self.changes, self.bookings, self.stops, self.wake_at = [], 0, 0, INFINITY
        self.has_other_sites = False
        try:
            self.begin(now, free, waiting, movable, displaceable, all_waiting)
            self.finder.has_fixed_jobs = has_fixed_jobs
            for job, sites, start in reservations:
                self.enter(job)
                for site in sites:
                    if start is None:
                        self.timeline.take(job, site, job.seconds_left)
                    else:
                        if not job.resumable:
                            self.timeline.book(job, site, max(start - now, LEAST_SECONDS), job.seconds_left)
                        self.timeline.nodes[self.timeline.sites[site].node].reserved = True
            if reservations:
                self.finder.reset()
            self.place_all(scorer, displaceable)
            return self.as_proposals() if self.changes else []
        finally:
            for job in self.running:
                job.role = FIXED

    def begin(self, double now, const long long[::1] free, list waiting, list movable, list displaceable,
              list all_waiting):
        cdef RoundJob job
        self.now, self.unseen, self.jobs, self.running = now, all_waiting.copy(), [], movable + displaceable
        self.timeline.reset(now, free)
        for job in waiting:
            job.role = WAITING
            self.unseen[job.kind] -= 1
            if self.enter(job):
                self.jobs.append(job)
        for job in movable:
            if self.enter(job):
                job.role = MOVABLE
                self.jobs.append(job)
                self.timeline.count_as_unplaced(job, 1)
        for job in displaceable:
            self.enter(job)
            job.role, job.position = DISPLACEABLE, len(self.jobs)
            self.timeline.count_as_unplaced(job, 1)
        cdef int groups = self.finder.group_count
        if len(self.jobs) >= self.capacity:
            self.capacity = 2 * len(self.jobs) + 16
            self.order = <Keyed*>realloc(self.order, 2 * self.capacity * sizeof(Keyed))
            self.bids = <double*>realloc(self.bids, self.capacity * (groups + 1) * sizeof(double))
            self.prices = <double*>realloc(self.prices, (groups + 1) * sizeof(double))
            if not (self.order and self.bids and self.prices):
                self.capacity = 0
                raise MemoryError
        self.finder.reset()

    def update(self, RoundJob job not None):
        self.enter(job)

    cdef int enter(self, RoundJob job) except -1:
        """Bring the job's figures up to date. Returns whether any open site could run it."""
        cdef Expectation expected = job.expectation
        cdef long long version = 0
        if job.first_site < 0:
            for source in <tuple>expected.sources:
                version += <long long>self.versions.get(source, 0)
            if version != <long long>expected.version:
                self.refresh(job)
        cdef double left = expected.left, done = expected.work_done, best = expected.best_speed or 1
        if job.first_site >= 0:
            left = (job.end - self.now) * job.speed
            done = job.work_done_at(self.now)
        job.seconds_left, job.seconds_done = max(left / best, LEAST_SECONDS), done / best
        job.placed = job.stays = job.named = False
        job.earlier_booking = job.booked_group
        return expected.best_speed > 0

    cdef int place_all(self, Scorer scorer, list displaceable) except -1:
        cdef RoundJob job
        cdef OptionFinder finder = self.finder
        cdef int position = 0, row, at, chosen, count = len(self.jobs), last = count - 1
        while last >= 0 and not finder.could_start(self.jobs[last]):
            last -= 1
        if last < 0:
            return 0
        scorer.order(self)
        for row in range(count):
            self.order[row].index = row
        sort_keyed(self.order, count)
        for row in range(count):
            (<RoundJob>self.jobs[self.order[row].index]).position = row
        last = count - 1
        while True:
            # Jobs behind the last one that could start could only be booked, which the next round does afresh.
            while last >= position and not finder.could_start(self.jobs[self.order[last].index]):
                last -= 1
            if position > last:
                break
            row = self.order[position].index
            job = self.jobs[row]
            job.placed = True
            if job.role == MOVABLE:
                self.timeline.count_as_unplaced(job, -1)
                finder.forget_victim(job.first_site)
            if finder.find(job):
                chosen = scorer.choose(self, row)
                self.carry_out(job, &finder.options[chosen])
                for at in range(finder.count if finder.options[chosen].action in (BOOK, PASS) else 0):
                    if finder.options[at].action == START:
                        # It waits though it has room, and what it waits for may never end.
                        wait = max(1.5 * finder.options[chosen].wait, finder.options[at].seconds / 20, 1.0)
                        self.wake_at = min(self.wake_at, self.now + wait)
            position += 1
        scorer.finish(self, position)
        for job in displaceable:
            finder.count = 0
            if finder.add_stay(job):
                self.carry_out(job, &finder.options[0])
        return 0

    cdef int carry_out(self, RoundJob job, Option* option) except -1:
        cdef int member, site
        job.booked_group = option.group if option.action == BOOK else -1
        if option.action == PASS:
            return 0
        for member in range(job.nodes):
            site = option.sites[member]
            if option.action == BOOK:
                self.timeline.book(job, site, option.wait, option.seconds)
            else:
                self.timeline.take(job, site, option.seconds)
                self.finder.groups[self.timeline.sites[site].group].room -= job.amount
                self.finder.forget_victim(site)
        self.bookings += option.action == BOOK
        job.stays = option.action == STAY
        if option.action == START:
            self.has_other_sites |= bool(self.changes) or self.finder.sites_with_room > job.nodes
            self.changes.append((job, tuple([option.sites[member] for member in range(job.nodes)])))
        return 0

    cdef list as_proposals(self):
        cdef RoundJob job, other
        cdef list proposals = [], stops, like_jobs
        cdef dict waiting = {}  # by expectation, the latest job first
        cdef int site, node
        for job, sites in self.changes:
            if job.role == WAITING:
                # Like jobs are interchangeable, so the earliest of them takes the start, whichever was scored highest.
                if job.expectation not in waiting:
                    like_jobs = [(other.id, other) for other in self.jobs if other.expectation is job.expectation]
                    waiting[job.expectation] = sorted(like_jobs, reverse=True)
                job = waiting[job.expectation].pop()[1]
            stops, at_once = [], job.role == WAITING
            if job.role == MOVABLE and not job.named:
                job.named = True
                stops.append(job.id)
            for site in sites if self.running else ():
                node = self.timeline.sites[site].node
                for other in <list>self.timeline.runs[node]:
                    if other.role != FIXED and not other.stays:
                        at_once = False
                        if not other.named:
                            other.named = True
                            stops.append(other.id)
            self.stops += len(stops)
            proposals.append((job, sites, None if at_once else tuple(stops)))
        return proposals

    cdef void find_prices(self) noexcept:
        """Given `bids`, by job and group, raise each group's price until the jobs that like it best fit in its room."""
        cdef int groups = self.finder.group_count, count = len(self.jobs), sweep, group, row, other, found
        cdef Keyed* limits = self.order + self.capacity
        cdef double elsewhere, price, demand
        cdef double* bids
        cdef bint changed
        for group in range(groups):
            self.prices[group] = 0
        for sweep in range(PRICE_SWEEPS):
            changed = False
            for group in range(groups):
                found, demand = 0, 0
                for row in range(count):
                    bids, elsewhere = self.bids + row * groups, 0
                    if bids[group] <= self.prices[group]:
                        continue
                    for other in range(groups):
                        if other != group and bids[other] - self.prices[other] > elsewhere:
                            elsewhere = bids[other] - self.prices[other]
                    if bids[group] - elsewhere > self.prices[group]:
                        limits[found].key, limits[found].index = bids[group] - elsewhere, row
                        demand += (<RoundJob>self.jobs[row]).size
                        found += 1
                if demand > self.finder.groups[group].room:
                    price = first_left_out(limits, found, self.finder.groups[group].room, self.jobs)
                    changed |= price > self.prices[group] * (1 + PRICE_TOLERANCE)
                    self.prices[group] = price * JUST_ABOVE
            if not changed:
                break

    def clearing_prices(self, const double[:, ::1] bids):
        """The lowest price for each group, per device, at which the jobs that gain most there fit in its room."""
        cdef int groups = self.finder.group_count, row, group
        for row in range(len(self.jobs)):
            for group in range(groups):
                self.bids[row * groups + group] = bids[row, group]
        self.find_prices()
        return np.array([self.prices[group] for group in range(groups)])

    def table(self):
        """The jobs' figures, as the first rows of a `JobTable`, and their speeds by group."""
        cdef int groups = self.finder.group_count, row, group
        figures, speeds = np.empty((7, len(self.jobs))), np.empty((len(self.jobs), groups))
        cdef double[:, ::1] columns = figures, by_group = speeds
        cdef RoundJob job
        for row, job in enumerate(self.jobs):
            columns[0, row], columns[1, row] = job.id, job.size / 1000
            columns[2, row] = job.seconds_left * job.expectation.best_speed
            columns[3, row] = job.seconds_done * job.expectation.best_speed
            columns[4, row], columns[5, row] = job.expectation.known, job.expectation.restart
            columns[6, row] = self.timeline.sites[job.first_site].group if job.role == MOVABLE else -1
            for group in range(groups):
                by_group[row, group] = job.expectation.speeds[group]
        return figures, speeds


cdef double first_left_out(Keyed* limits, int count, double room, list jobs) noexcept:
    """The key of the first job that does not fit, taking them by falling key. It is found by quickselect."""
    cdef int low = 0, high = count, at, above
    cdef double pivot = 0, size_above, size_equal
    while low < high:
        pivot, above, size_above, size_equal = limits[(low + high) // 2].key, low, 0, 0
        at = low
        while at < high:
            if limits[at].key > pivot:
                size_above += (<RoundJob>jobs[limits[at].index]).size
                limits[above], limits[at] = limits[at], limits[above]
                above += 1
            elif limits[at].key == pivot:
                size_equal += (<RoundJob>jobs[limits[at].index]).size
                high -= 1
                limits[at] = limits[high]
                continue
            at += 1
        if size_above > room:
            high = above
        elif size_above + size_equal > room:
            break
        else:
            low, room = above, room - size_above - size_equal
    return pivot
