"""What is free on each node from now on, given the expected ends of running jobs and the bookings of one round.

A node's steps are built only when a round first asks about it, so a round on a large cluster touches few nodes.
"""

from libc.math cimport INFINITY
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memmove

from duetto.policies.rounds.candidates cimport FIXED, RoundJob

cdef double SOON = 1e-3  # no running job is expected to end sooner than this


cdef inline bint step_holds(NodeState* node, int step, int column, RoundJob job) noexcept:
    cdef double* row = node.rows + step * (node.columns + 1) + 1
    return row[column] >= job.amount and row[0] >= job.cpus and row[node.columns - 1] >= job.memory


cdef inline double step_time(NodeState* node, int step) noexcept:
    return node.rows[step * (node.columns + 1)]


cdef inline void add_to_steps(NodeState* node, int first, int stop, int column, RoundJob job, double sign) noexcept:
    cdef double* row
    cdef int step
    for step in range(first, stop):
        row = node.rows + step * (node.columns + 1) + 1
        row[column] += sign * job.amount
        row[0] += sign * job.cpus
        row[node.columns - 1] += sign * job.memory


cdef class CapacityTimeline:
    def __init__(self, sites, groups):
        """`sites` are the view's, in which those of one node are neighbours. `groups` has the group of each."""
        self.site_count = len(sites)
        self.sites = <SiteState*>calloc(self.site_count + 1, sizeof(SiteState))
        self.nodes = <NodeState*>calloc(self.site_count + 1, sizeof(NodeState))
        if self.sites == NULL or self.nodes == NULL:
            raise MemoryError
        cdef NodeState* node = NULL
        racks = {}
        for index, site in enumerate(sites):
            if not site.numbers:
                node = &self.nodes[self.node_count]
                node.first_site, node.columns = index, 1
                node.free_memory = INFINITY if site.node.memory is None else site.node.memory
                self.node_count += 1
            elif site.kind != "cpu":
                self.sites[node.first_site].accelerators_per_cpu += site.size / max(self.sites[node.first_site].size, 1)
            node.columns += 1
            self.sites[index].node, self.sites[index].group = self.node_count - 1, groups[index]
            self.sites[index].rack = racks.setdefault(site.node.rack, len(racks))
            self.sites[index].size, self.sites[index].hidden_speed = site.size, 1
        self.runs = [[] for _ in range(self.node_count)]

    def __dealloc__(self):
        for node in range(self.node_count):
            free(self.nodes[node].rows)
        free(self.sites)
        free(self.nodes)

    def add_run(self, RoundJob job):
        for site in job.sites:
            node = self.sites[site].node
            self.runs[node].append(job)
            self.nodes[node].free_memory -= job.memory
            self.nodes[node].ends_changed = True

    def remove_run(self, RoundJob job):
        for site in job.sites:
            node = self.sites[site].node
            self.runs[node].remove(job)
            self.nodes[node].free_memory += job.memory
            self.nodes[node].ends_changed = True

    def set_hidden_speeds(self, const double[::1] speeds, const double[::1] deviations):
        cdef int site
        for site in range(self.site_count):
            self.sites[site].hidden_speed, self.sites[site].deviation = speeds[site], deviations[site]

    def set_free_parts(self, int site, tuple parts):
        fragments = [part for part in parts if part < 1000]
        self.sites[site].fragments, self.sites[site].largest_fragment = sum(fragments), max(fragments, default=0)

    cdef int reset(self, double now, const long long[::1] free) except -1:
        cdef SiteState* site
        cdef NodeState* node
        cdef RoundJob job
        cdef int index, number
        self.now = now
        for number in range(self.node_count):
            node = &self.nodes[number]
            node.memory_room, node.unplaced_memory, node.reserved, node.built = node.free_memory, 0, False, False
            for index in range(node.first_site, node.first_site + node.columns - 1):
                site = &self.sites[index]
                site.room, site.unplaced = free[index], 0
                site.stranded, site.largest_part = site.fragments, site.largest_fragment
                if node.ends_changed:
                    site.first_end, site.last_end = INFINITY, -INFINITY
                    for job in <list>self.runs[number]:
                        site.first_end, site.last_end = min(site.first_end, job.end), max(site.last_end, job.end)
                site.drained = max(site.last_end - now, 0)
            node.ends_changed = False
        return 0

    cdef void count_as_unplaced(self, RoundJob job, double sign) noexcept:
        """With sign 1, the running job's room is open to others. With -1, it has had its turn to keep that room."""
        cdef int member, index
        cdef NodeState* node
        for member in range(job.nodes):
            index = job.first_site if member == 0 else job.sites[member]
            node = &self.nodes[self.sites[index].node]
            self.sites[index].unplaced += sign * job.amount
            self.sites[node.first_site].unplaced += sign * job.cpus
            node.unplaced_memory += sign * job.memory
            if sign > 0:
                self.sites[index].room += job.amount
                self.sites[node.first_site].room += job.cpus
                node.memory_room += job.memory

    cdef bint has_room(self, RoundJob job, int index) noexcept:
        cdef SiteState* site = &self.sites[index]
        if site.room - site.stranded < (1000 if job.is_part else job.amount):
            if not job.is_part or site.largest_part < job.amount:
                return False
        cdef NodeState* node = &self.nodes[site.node]
        return self.sites[node.first_site].room >= job.cpus and node.memory_room >= job.memory

    cdef double shared_seconds(self, RoundJob job) noexcept:
        """How long a part of a GPU could run beside other parts, which hold that GPU anyway. At most its time left."""
        cdef double longest = 0
        cdef RoundJob other
        cdef int index
        for index in range(self.site_count):
            if self.sites[index].largest_part >= job.amount and job.expectation.usable[index]:
                for other in <list>self.runs[self.sites[index].node]:
                    if other.is_part:
                        longest = max(longest, other.end - self.now)
                if longest >= job.seconds_left:
                    return job.seconds_left
        return longest

    cdef double displaced(self, RoundJob job, int index) noexcept:
        """The thousandths of a device that running jobs would lose if the job started there."""
        cdef SiteState* site = &self.sites[index]
        cdef NodeState* node = &self.nodes[site.node]
        cdef SiteState* cpus = &self.sites[node.first_site]
        cdef double spare = site.room - site.unplaced - (0 if job.is_part else site.stranded)
        if spare < job.amount:
            return job.amount - max(spare, 0)
        if (job.cpus and cpus.room - cpus.unplaced < job.cpus) or (
            job.memory and node.memory_room - node.unplaced_memory < job.memory
        ):
            return job.amount
        return 0

    cdef int take(self, RoundJob job, int index, double seconds) except -1:
        """The job runs there from now."""
        cdef SiteState* site = &self.sites[index]
        cdef NodeState* node = self.built(site.node)
        site.room -= job.amount
        self.sites[node.first_site].room -= job.cpus
        node.memory_room -= job.memory
        if job.is_part:
            if site.largest_part < job.amount:
                site.stranded += 1000
                site.largest_part = 1000
            site.stranded -= job.amount
            site.largest_part -= job.amount
        return self.book(job, index, 0, seconds)

    cdef int book(self, RoundJob job, int index, double start, double seconds) except -1:
        cdef SiteState* site = &self.sites[index]
        cdef NodeState* node = self.built(site.node)
        cdef int first = self.split_at(node, start)
        cdef int stop = self.split_at(node, start + max(seconds, SOON))
        add_to_steps(node, first, stop, index - node.first_site, job, -1)
        site.drained = max(site.drained, start + seconds)
        return 0

    cdef double first_conflict(self, RoundJob job, int index) except -1:
        """Seconds until a booking needs the room that the job would take now; infinite if none does."""
        cdef NodeState* node = &self.nodes[self.sites[index].node]
        cdef int step
        if node.built:
            for step in range(node.steps):
                if not step_holds(node, step, index - node.first_site, job):
                    return step_time(node, step)
        return INFINITY

    cdef double earliest_start(self, RoundJob job, int index, double seconds, double* idle) except -1:
        """Of a booking that begins later than now. `idle` gets the device time that would go unused until then."""
        cdef NodeState* node = self.built(self.sites[index].node)
        cdef int step, first = -1, column = index - node.first_site
        for step in range(1, node.steps):
            if first >= 0 and step_time(node, step) >= step_time(node, first) + seconds:
                break
            if not step_holds(node, step, column, job):
                first = -1
            elif first < 0:
                first = step
        if first < 0:
            return INFINITY
        # Only what stays free all the way to the start is lost to other jobs.
        cdef double unused = job.amount
        idle[0] = 0
        for step in range(first - 1, -1, -1):
            unused = min(unused, node.rows[step * (node.columns + 1) + 1 + column])
            if unused <= 0:
                break
            idle[0] += unused * (step_time(node, step + 1) - step_time(node, step))
        return step_time(node, first)

    cdef double rough_start(self, RoundJob job, int index) noexcept:
        """A guess between the site's first end and its last, to choose the few sites that deserve an exact answer."""
        cdef SiteState* site = &self.sites[index]
        cdef double first = min(max(site.first_end - self.now, 0), site.drained)
        if self.nodes[site.node].built:
            return site.drained
        return first + (site.drained - first) * max(job.amount - site.room, 0) / max(site.size - site.room, 1)

    cdef NodeState* built(self, int number) except NULL:
        cdef NodeState* node = &self.nodes[number]
        if node.built:
            return node
        node.built, node.steps = True, 0
        self.split_at(node, 0)
        cdef int column, member, index, first
        for column in range(node.columns - 1):
            node.rows[1 + column] = self.sites[node.first_site + column].room
            self.sites[node.first_site + column].drained = 0
        node.rows[node.columns] = node.memory_room
        cdef RoundJob job
        cdef double seconds
        for job in <list>self.runs[number]:
            if job.role == FIXED:
                index, member = job.first_site, 1
                while self.sites[index].node != number:
                    index, member = job.sites[member], member + 1
                seconds = max(job.end - self.now, SOON)
                first = self.split_at(node, seconds)
                add_to_steps(node, first, node.steps, index - node.first_site, job, 1)
                self.sites[index].drained = max(self.sites[index].drained, seconds)
        return node

    cdef int split_at(self, NodeState* node, double time) except -1:
        """The step that begins at this time, which is made if there is none."""
        cdef int width = node.columns + 1, step = node.steps
        cdef double* rows
        while step and step_time(node, step - 1) > time:
            step -= 1
        if step and step_time(node, step - 1) == time:
            return step - 1
        if node.steps == node.capacity:
            rows = <double*>realloc(node.rows, (2 * node.capacity + 8) * width * sizeof(double))
            if rows == NULL:
                raise MemoryError
            node.rows, node.capacity = rows, 2 * node.capacity + 8
        rows = node.rows + step * width
        memmove(rows + width, rows, (node.steps - step) * width * sizeof(double))
        if step:
            memcpy(rows, rows - width, width * sizeof(double))
        rows[0] = time
        node.steps += 1
        return step
