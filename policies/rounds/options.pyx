"""The choices that a job has at its turn in a round: a few for each group of like sites.

Sites of one model, speed and price form a group. A policy chooses among groups, and between starting and waiting.
Within a group, the site is the one that displaces least, is believed fastest, and is then packed tightest.
"""

from libc.math cimport INFINITY
from libc.stdlib cimport calloc, free, qsort

from duetto.policies.rounds.candidates cimport FIXED, MOVABLE, RoundJob
from duetto.policies.rounds.timeline cimport SiteState, CapacityTimeline

cdef double CLEARLY_FASTER = 1.15  # a job waits or moves within its group only for a node that is this much faster
cdef int MANY_SITES = 24  # in a larger group, only the sites that look best are searched for a booking
cdef int NOT_KNOWN = -1
cdef int NOBODY = 1 << 20

# The weights of a site's drawbacks, each of which outweighs all the later ones.
cdef double OTHER_GROUP = 1e7, DELAYS_BOOKING = 1e5, DISPLACES = 1e4, STRANDS_ACCELERATORS = 1e2, OTHER_RACK = 2


cdef int compare_keyed(const void* one, const void* other) noexcept nogil:
    cdef const Keyed* a = <const Keyed*>one
    cdef const Keyed* b = <const Keyed*>other
    return -1 if a.key < b.key else 1 if a.key > b.key else a.index - b.index


cdef void sort_keyed(Keyed* items, int count) noexcept:
    """By rising key, then index."""
    qsort(items, count, sizeof(Keyed), compare_keyed)


cdef class OptionFinder:
    def __init__(self, CapacityTimeline timeline not None, groups, bint looks_ahead, check):
        """`groups` has the kind and price of each. Unless it `looks_ahead`, a job can only start now or not at all.

        `check(candidate, site)` is asked where the timeline alone cannot tell whether a job may start. It gives the
        seconds that the job takes to set up there, or -1.
        """
        self.check = check
        self.timeline, self.group_count, self.looks_ahead = timeline, len(groups), looks_ahead
        cdef int sites = timeline.site_count + 1, most_options = 2 * self.group_count + 2, index, number, filled = 0
        self.groups = <Group*>calloc(self.group_count + 1, sizeof(Group))
        self.options = <Option*>calloc(most_options, sizeof(Option))
        self.site_buffer = <int*>calloc(most_options * sites, sizeof(int))
        self.members = <int*>calloc(sites, sizeof(int))
        self.victims = <int*>calloc(sites, sizeof(int))
        self.rack_counts = <int*>calloc(sites, sizeof(int))
        self.keyed = <Keyed*>calloc(sites, sizeof(Keyed))
        if not (self.groups and self.options and self.site_buffer and self.members and self.victims):
            raise MemoryError
        if not (self.rack_counts and self.keyed):
            raise MemoryError
        for number, (kind, price) in enumerate(groups):
            self.groups[number].kind, self.groups[number].price, self.groups[number].first = kind, price, filled
            for index in range(timeline.site_count):
                if timeline.sites[index].group == number:
                    self.members[filled] = index
                    self.groups[number].size += timeline.sites[index].size
                    filled += 1
            self.groups[number].count = filled - self.groups[number].first

    def __dealloc__(self):
        free(self.groups)
        free(self.options)
        free(self.site_buffer)
        free(self.members)
        free(self.victims)
        free(self.rack_counts)
        free(self.keyed)

    cdef void reset(self) noexcept:
        cdef int number, member, index
        cdef Group* group
        for number in range(self.group_count):
            group = &self.groups[number]
            group.room = group.fastest = 0
            for member in range(group.first, group.first + group.count):
                index = self.members[member]
                group.room += max(self.timeline.sites[index].room, 0)
                group.fastest = max(group.fastest, self.timeline.sites[index].hidden_speed)
                self.victims[index] = NOT_KNOWN

    cdef bint could_start(self, RoundJob job) noexcept:
        cdef int number, member, index, missing = job.nodes
        cdef Group* group
        for number in range(self.group_count):
            group = &self.groups[number]
            if job.expectation.speeds[number] > 0 and group.room >= job.amount:
                for member in range(group.first, group.first + group.count):
                    index = self.members[member]
                    if job.expectation.usable[index] and self.timeline.has_room(job, index):
                        missing -= 1
                        if not missing:
                            return True
        return False

    cdef int find(self, RoundJob job) except -1:
        """Fill `options`. A job that can start without delaying anyone is never offered to wait for nothing."""
        cdef int number, own_group = -1
        cdef bint can_start = False
        cdef double least_hidden_speed
        cdef Option* option
        self.count = self.sites_with_room = 0
        # A booking that rests on guesses alone leaves devices idle for nothing. The core's ageing bounds such a wait.
        if not (job.resumable or job.expectation.known or job.limit < INFINITY or self.could_start(job)):
            return 0
        if self.must_start and not job.resumable and self.find_starts(job):
            return self.count
        if job.role == MOVABLE and self.add_stay(job):
            own_group, can_start = self.options[0].group, True
        for number in range(self.group_count):
            if job.expectation.speeds[number] <= 0:
                continue
            if number == own_group:
                least_hidden_speed = CLEARLY_FASTER * self.options[0].speed / job.expectation.speeds[number]
                if self.looks_ahead and self.groups[number].fastest >= least_hidden_speed:
                    self.add_start(job, number, least_hidden_speed)
                continue
            least_hidden_speed = 0
            if self.add_start(job, number, 0):
                option = &self.options[self.count - 1]
                if job.resumable or option.conflict >= option.seconds:
                    can_start = True
                    least_hidden_speed = CLEARLY_FASTER * option.speed / job.expectation.speeds[number]
            if self.looks_ahead and not job.resumable and self.groups[number].fastest >= least_hidden_speed:
                self.add_booking(job, number, least_hidden_speed)
        if can_start or not self.looks_ahead:
            return self.count
        if job.resumable and self.has_fixed_jobs:
            for number in range(self.group_count):
                if job.expectation.speeds[number] > 0:
                    self.add_booking(job, number, 0)
        if self.count:
            self.new_option(PASS, self.options[0].group, job)
            self.count += 1
        return self.count

    cdef int find_starts(self, RoundJob job) except -1:
        """Fill `options` with the starts that delay no booking."""
        cdef int number
        for number in range(self.group_count):
            if job.expectation.speeds[number] > 0 and self.add_start(job, number, 0):
                self.count -= self.options[self.count - 1].conflict < self.options[self.count - 1].seconds
        return self.count

    cdef Option* new_option(self, Action action, int group, RoundJob job) noexcept:
        """It counts as an option only once `count` has been raised."""
        cdef Option* option = &self.options[self.count]
        option.action, option.group, option.sites = action, group, self.site_buffer + self.count * job.nodes
        option.speed = option.deviation = option.wait = option.seconds = option.displaced = 0
        option.idle = option.outlast = option.leftover = option.hidden_speed = 0
        option.conflict, option.victim = INFINITY, NOBODY
        return option

    cdef int add_stay(self, RoundJob job) except -1:
        cdef Option* option = self.new_option(STAY, self.timeline.sites[job.first_site].group, job)
        cdef int member
        for member in range(job.nodes):
            option.sites[member] = job.first_site if member == 0 else job.sites[member]
            if not self.timeline.has_room(job, option.sites[member]):
                return False
        return self.describe(job, option)

    cdef int add_start(self, RoundJob job, int number, double least_hidden_speed) except -1:
        cdef CapacityTimeline timeline = self.timeline
        cdef double* speeds = job.expectation.speeds
        cdef int other, member, index, found = 0
        cdef double key, seconds, displaced, setup
        cdef SiteState* site
        cdef Group* group
        if self.groups[number].room < job.amount:
            return False
        for other in range(self.group_count):
            # A gang goes at the pace of its slowest member, so it may fill up with nodes of faster groups.
            if other != number and (job.nodes == 1 or speeds[other] < speeds[number]):
                continue
            group = &self.groups[other]
            for member in range(group.first, group.first + group.count):
                index = self.members[member]
                site = &timeline.sites[index]
                if not (timeline.has_room(job, index) and job.expectation.usable[index]):
                    continue
                if site.hidden_speed < least_hidden_speed:
                    continue
                setup = self.check(job, index) if job.needs_check or timeline.nodes[site.node].reserved else 0
                if setup < 0:
                    continue
                seconds, displaced = self.seconds_on(job, index), timeline.displaced(job, index)
                key = OTHER_GROUP * (other != number) + STRANDS_ACCELERATORS * site.accelerators_per_cpu
                key += DISPLACES * displaced / job.amount + setup / (seconds + setup)
                key += 0.02 * max(site.room - site.unplaced, 0) / site.size
                if self.looks_ahead:
                    key += 1 / site.hidden_speed
                    if displaced and group.count > 1:
                        key += 1 / (1.0 + self.next_victim(index))
                    if not job.resumable:
                        key += 0.2 * max(1 - site.drained / seconds, 0) * (1 - job.amount / site.size)
                        key += DELAYS_BOOKING * max(1 - timeline.first_conflict(job, index) / seconds, 0)
                self.keyed[found].key, self.keyed[found].index = key, index
                found += 1
        self.sites_with_room += found
        cdef Option* option = self.new_option(START, number, job)
        return self.choose_sites(job, number, found, option.sites) and self.describe(job, option)

    cdef int add_booking(self, RoundJob job, int number, double least_hidden_speed) except -1:
        cdef CapacityTimeline timeline = self.timeline
        cdef double* speeds = job.expectation.speeds
        cdef int other, member, index, found = 0, kept = 0, shortlist = 3 * job.nodes + 1
        cdef double start, seconds, idle = 0, bound = INFINITY
        cdef Group* group
        for other in range(self.group_count):
            if other != number and (job.nodes == 1 or speeds[other] < speeds[number]):
                continue
            group = &self.groups[other]
            for member in range(group.first, group.first + group.count):
                index = self.members[member]
                if least_hidden_speed and job.nodes == 1 and timeline.has_room(job, index):
                    continue  # Its start passed this site over, and would do so again when the booking came due.
                if job.expectation.usable[index] and timeline.sites[index].hidden_speed >= least_hidden_speed:
                    start = timeline.rough_start(job, index) if group.count > MANY_SITES else 0
                    if start < bound:
                        self.keyed[found].key, self.keyed[found].index = start, index
                        found += 1
                        if group.count > MANY_SITES and found >= 3 * shortlist:
                            sort_keyed(self.keyed, found)
                            found, bound = shortlist, self.keyed[shortlist - 1].key
        for member in range(found):
            index = self.keyed[member].index
            seconds = self.seconds_on(job, index)
            if job.nodes > 1 and timeline.has_room(job, index) and timeline.first_conflict(job, index) == INFINITY:
                start = 0
            else:
                start = timeline.earliest_start(job, index, seconds, &idle)
            if start < INFINITY:
                self.keyed[kept].key, self.keyed[kept].index = start + (seconds if job.nodes == 1 else 0), index
                kept += 1
        cdef Option* option = self.new_option(BOOK, number, job)
        if not self.choose_sites(job, -1, kept, option.sites):
            return False
        cdef int ready = 0
        for member in range(job.nodes):
            index = option.sites[member]
            if job.nodes > 1 and self.keyed[member].key == 0:
                ready += 1
            else:
                option.wait = max(option.wait, timeline.earliest_start(job, index, self.seconds_on(job, index), &idle))
                option.idle += idle
        option.idle += ready * job.amount * option.wait
        return option.wait > 0 and self.describe(job, option)

    cdef int choose_sites(self, RoundJob job, int group, int found, int* sites) noexcept:
        """The best of `keyed`, on distinct nodes. With a `group`, one must be in it, and a gang prefers one rack."""
        cdef SiteState* states = self.timeline.sites
        cdef int at, earlier, best = 0, chosen = 0, rack = -1
        if found < job.nodes:
            return False
        if job.nodes == 1:
            for at in range(1, found):
                if self.keyed[at].key < self.keyed[best].key:
                    best = at
            sites[0] = self.keyed[best].index
            return True
        if group >= 0:
            for at in range(found):
                self.rack_counts[states[self.keyed[at].index].rack] += self.keyed[at].key < DISPLACES
            for at in range(found):
                # The smallest rack that is large enough leaves the larger ones to larger gangs.
                earlier = states[self.keyed[at].index].rack
                if self.rack_counts[earlier] >= job.nodes:
                    if rack < 0 or self.rack_counts[earlier] < self.rack_counts[rack]:
                        rack = earlier
            for at in range(found):
                self.rack_counts[states[self.keyed[at].index].rack] = 0
                self.keyed[at].key += OTHER_RACK * (states[self.keyed[at].index].rack != rack)
        sort_keyed(self.keyed, found)
        for at in range(found):
            for earlier in range(chosen):
                if states[sites[earlier]].node == states[self.keyed[at].index].node:
                    break
            else:
                self.keyed[chosen] = self.keyed[at]
                sites[chosen] = self.keyed[at].index
                chosen += 1
                if chosen == job.nodes:
                    return group < 0 or states[sites[0]].group == group
        return False

    cdef int describe(self, RoundJob job, Option* option) except -1:
        """Fill in the rest of an option whose sites are chosen, and count it."""
        cdef CapacityTimeline timeline = self.timeline
        cdef SiteState* site
        cdef int member, index
        option.speed = INFINITY
        for member in range(job.nodes):
            site = &timeline.sites[option.sites[member]]
            option.speed = min(option.speed, job.expectation.speeds[site.group] * site.hidden_speed)
            option.deviation = max(option.deviation, site.deviation)
            option.hidden_speed += site.hidden_speed / job.nodes
        if option.speed <= 0:  # it runs on a node that has been drained since
            option.speed = job.speed
        option.seconds = job.seconds_left * job.expectation.best_speed / option.speed
        if option.action != STAY and job.seconds_done > 0:
            option.seconds += job.expectation.restart
        for member in range(job.nodes):
            index = option.sites[member]
            site = &timeline.sites[index]
            option.outlast += max(option.wait + option.seconds - site.drained, 0) * (1 - job.amount / site.size)
            if option.action != BOOK:
                option.leftover += max(site.room - site.unplaced - job.amount, 0) / site.size / job.nodes
                if not job.resumable:
                    option.conflict = min(option.conflict, timeline.first_conflict(job, index))
            if option.action == START and timeline.displaced(job, index):
                option.displaced += timeline.displaced(job, index)
                option.victim = min(option.victim, self.next_victim(index))
        self.count += 1
        return True

    cdef double seconds_on(self, RoundJob job, int index) noexcept:
        cdef SiteState* site = &self.timeline.sites[index]
        return job.seconds_left * job.expectation.best_speed / (job.expectation.speeds[site.group] * site.hidden_speed)

    cdef void forget_victim(self, int index) noexcept:
        self.victims[index] = NOT_KNOWN

    cdef int next_victim(self, int index) except -2:
        """The position of the job that would lose its room next on the site. The last in the order go first."""
        if self.victims[index] != NOT_KNOWN:
            return self.victims[index]
        cdef SiteState* site = &self.timeline.sites[index]
        cdef double lost = site.unplaced - site.room, amount
        cdef int last, below = NOBODY
        cdef RoundJob job
        while True:
            last, amount = -1, 0
            for job in <list>self.timeline.runs[site.node]:
                if job.role != FIXED and not job.placed and last < job.position < below:
                    last, amount = job.position, job.amount
            if last < 0:
                break
            below, lost = last, lost - amount
            if lost < 0:
                break
        self.victims[index] = below
        return below
