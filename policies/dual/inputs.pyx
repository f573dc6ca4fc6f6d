"""What the agents see. Every input is a ratio, and none names a model, so one policy serves any cluster.

Inputs that measure a cost are given one by one. How much each counts, and whether at all, is for the agents to learn.
"""

from libc.math cimport INFINITY, exp, fabs, log, log1p, pow, sqrt
from libc.stdlib cimport free, realloc
from libc.string cimport memset

from duetto.policies.rounds.candidates cimport MOVABLE, RoundJob
from duetto.policies.rounds.options cimport BOOK, PASS, START, STAY, Group, Option, OptionFinder
from duetto.policies.rounds.round cimport Round

JOB_INPUTS = (
    "its time left",
    "a guess of its time left",
    "the work that it has done",
    "its size",
    "that it is running",
    "that it can be stopped",
    "the least capacity that it can do with",
    "its speed on the average device",
    "its margin over the going prices",
    "how long it has waited",
    "how much a wait adds to its slowdown",
    "the doubt about its length",
    "the load",
    "its share of the cluster",
    "that it needs no accelerator",
    "that nothing is known of it yet",
    "its size, as its length is unknown",
)
GROUP_INPUTS = ("worth", "share that is free", "going price", "share of its kind", "fee")
OPTION_INPUTS = (
    "its speed there",
    "the wait",
    "the run time",
    "the capacity denied to the jobs behind it",
    "the capacity denied to jobs to come",
    "devices left idle until it starts",
    "keeping a node from becoming empty",
    "delaying a booking",
    "the risk of delaying a booking",
    "the length of that delay",
    "that it is a booking for later",
    "the fee",
    "the room left on the node",
    "the doubt about the node's speed",
    "taking the last free devices",
    "its speed there, against its best",
    "the going price of the model",
    "the speed there of the jobs behind it",
    "staying where it runs",
    "staying on its model",
    "displacing a job",
    "how far behind the displaced job is",
    "the cost of a restart",
    "the doubt about its speed there",
    "waiting with no booking",
    "how far off a booking is",
    "the size of a job that is not booked",
    "the bookings made already",
    "its length",
    "its size",
    "the load",
    "its place in the order",
    "how much a wait adds to its slowdown",
    "the doubt about its length",
)
assert (len(JOB_INPUTS), len(GROUP_INPUTS), len(OPTION_INPUTS)) == (JOB_WIDTH, GROUP_WIDTH, OPTION_WIDTH)

cdef int MEMORY = 256  # arrivals that the averages reach back over
cdef int CPU = 3
cdef double LEAST_WORTH = 0.05  # a model that nobody has wanted yet is not free
cdef double MOST_LOAD = 4  # a burst is not taken for a lasting rate above this many times the capacity
cdef double MOST_WEIGHT = 30


cdef inline float bounded(double value) noexcept:
    """A cluster far from all those in training looks like the nearest that was there."""
    return -3 if value < -3 else value if value < 3 else 3


cdef inline float squashed(double value) noexcept:
    """Nearly the value itself while that is small."""
    return 0 if value == 0 else 3 * value / (3 + fabs(value))


cdef class AgentInputs:
    def __init__(self, objective):
        self.slowdown_weight, self.fee_weight, self.patience = objective.slowdown, objective.fee, objective.patience

    def __dealloc__(self):
        free(self.worth)
        free(self.speed_behind)
        free(self.top_bids)

    def add_groups(self, int known, int count):
        """Groups keep their numbers for good, and new ones come after the `known` ones."""
        self.worth = <double*>realloc(self.worth, (count + 1) * sizeof(double))
        self.speed_behind = <double*>realloc(self.speed_behind, (count + 1) * sizeof(double))
        if not (self.worth and self.speed_behind):
            raise MemoryError
        for group in range(known, count):
            self.worth[group] = 1

    def note_arrival(self, Round round not None, RoundJob job not None):
        cdef double best = job.expectation.best_speed
        if best <= 0:
            return
        cdef Demand* demand = &self.demands[job.kind]
        cdef double seconds = max(job.expectation.left / best, 1e-3), gap = max(job.submitted - demand.last_arrival, 0)
        demand.arrivals += 1
        cdef double rate = 1.0 / min(demand.arrivals, MEMORY)
        demand.seconds += rate * (seconds - demand.seconds)
        demand.log_seconds += rate * (log(seconds) - demand.log_seconds)
        demand.work += rate * (seconds * job.size - demand.work)
        demand.log_size += rate * (log(job.size) - demand.log_size)
        demand.wide += rate * ((job.size > 1000) - demand.wide)
        demand.weight += rate * (self.weight(job) - demand.weight)
        demand.recent = demand.recent * exp(-gap / demand.seconds) + 1
        demand.lasting = demand.lasting * exp(-gap / (10 * demand.seconds)) + 1
        demand.last_arrival = job.submitted if demand.arrivals == 1 else demand.last_arrival + gap
        cdef int group
        for group in range(round.finder.group_count):
            if round.finder.groups[group].kind == job.kind:
                self.worth[group] += rate * (max(job.expectation.speeds[group] / best, LEAST_WORTH) - self.worth[group])

    cdef double weight(self, RoundJob job) noexcept:
        """What a second of the job's time costs under the objective."""
        cdef double brevity = job.expectation.brevity * job.expectation.best_speed
        return min(1 + self.slowdown_weight * self.demands[job.kind].seconds * brevity, MOST_WEIGHT)

    cdef int begin(self, Round round) except -1:
        cdef OptionFinder finder = round.finder
        cdef int count = len(round.jobs), groups = finder.group_count, kind, row, number
        cdef RoundJob job
        cdef Demand* demand
        cdef Group* group
        cdef bint any_resumable = False
        cdef double bid, quiet, relative
        if count > self.capacity:
            self.capacity = 0
            self.top_bids = <double*>realloc(self.top_bids, 2 * count * sizeof(double))
            if not self.top_bids:
                raise MemoryError
            self.capacity = 2 * count
        self.passed = 0
        for kind in range(KIND_COUNT):
            demand = &self.demands[kind]
            demand.jobs = 0
            demand.size = demand.capacity = demand.room = demand.mean_price = demand.top_bid_price = 0
            demand.weight_behind = demand.size_behind = 0
        for number in range(groups):
            group = &finder.groups[number]
            demand = &self.demands[group.kind]
            demand.size += group.size
            demand.capacity += group.size * self.worth[number]
            demand.room += group.room * self.worth[number]
            demand.mean_price += group.size * group.price
            self.speed_behind[number] = round.prices[number] = 0
        for row in range(count):
            job = round.jobs[row]
            demand = &self.demands[job.kind]
            if not demand.arrivals:  # it was running when the policy took over
                self.note_arrival(round, job)
            demand.jobs += 1
            demand.weight_behind += self.weight(job)
            demand.size_behind += job.size
            any_resumable |= job.resumable
            for number in range(groups):
                self.speed_behind[number] += job.size * job.expectation.speeds[number] / job.expectation.best_speed
        for row in range(count if any_resumable else 0):
            # A job with little left gains most from a device. Where that is unknown, one that has done little does.
            job = round.jobs[row]
            relative = exp(self.demands[job.kind].log_seconds)
            if job.expectation.known or not job.resumable:
                bid = pow(job.seconds_left / relative * job.size / 1000, -0.4)
            else:
                bid = pow(job.seconds_done / relative + 0.1, -0.7) / (job.size / 1000)
            self.top_bids[row] = bid
            for number in range(groups):
                round.bids[row * groups + number] = bid * job.expectation.speeds[number] / job.expectation.best_speed
        if any_resumable:
            round.find_prices()
        for kind in range(KIND_COUNT):
            demand = &self.demands[kind]
            if demand.jobs:
                demand.mean_price /= max(demand.size, 1)
                demand.load = log((demand.size_behind * (1 + round.unseen / <double>count)) / max(demand.size, 1) + 0.2)
                demand.weight_behind += demand.weight * round.unseen * demand.jobs / count
                quiet = max(round.now - demand.last_arrival, 0) / demand.seconds
                demand.expected = 0.35 * demand.recent * exp(-quiet) + 0.065 * demand.lasting * exp(-quiet / 10)
                demand.expected = min(demand.expected, MOST_LOAD * demand.capacity * demand.seconds / demand.work)
        for number in range(groups):
            demand = &self.demands[finder.groups[number].kind]
            demand.top_bid_price = max(demand.top_bid_price, round.prices[number])
        return 0

    cdef void of_job(self, Round round, int row, float* out) noexcept:
        cdef RoundJob job = round.jobs[row]
        cdef Demand* demand = &self.demands[job.kind]
        cdef int number
        cdef double relative, cheapest = INFINITY, mean_speed = 0, margin = 0.03 if job.resumable else 1
        for number in range(round.finder.group_count):
            relative = job.expectation.speeds[number] / job.expectation.best_speed
            if relative > 0:
                cheapest = min(cheapest, self.worth[number] / relative)
                mean_speed += relative * round.finder.groups[number].size
                if job.resumable:
                    margin = max(margin, relative - round.prices[number] / self.top_bids[row])
        cdef bint unknown = job.resumable and not job.expectation.known
        cdef double length = (log(job.seconds_left) - demand.log_seconds) / 4
        cdef double waited = max(round.now - job.submitted - job.seconds_done, 0)
        out[0] = 0 if unknown else bounded(length)
        out[1] = bounded(length) / 2 if unknown else 0
        out[2] = bounded(log(job.seconds_done / exp(demand.log_seconds) + 0.05) / 3 + 0.5) if unknown else 0
        cdef double size = bounded((log(job.size) - demand.log_size) / 3)
        out[3], out[16] = size, size * unknown
        out[4] = 0.3 * (job.role == MOVABLE)
        out[5] = 0.5 * job.resumable
        out[6] = bounded(log(cheapest) / 2)
        out[7] = bounded(log(mean_speed / demand.capacity) / 2)
        out[8] = log(margin) / 3
        out[9] = bounded(log1p(3 * waited / (self.patience * demand.seconds)) / 3)
        out[10] = log(self.weight(job)) / 3
        out[11] = bounded(job.expectation.sigma / 3)
        out[12] = bounded(demand.load / 2)
        out[13] = job.size / max(demand.size, 1)
        out[14] = 0.5 * (job.kind == CPU)
        out[15] = 0.5 * (unknown and job.seconds_done == 0)

    cdef bint of_group(self, Round round, int number, float* out) noexcept:
        """Returns False for a group that no job of the round could use."""
        cdef Group* group = &round.finder.groups[number]
        cdef Demand* demand = &self.demands[group.kind]
        if not demand.jobs or not group.size:
            return False
        out[0] = self.worth[number]
        out[1] = group.room / group.size
        out[2] = round.prices[number] / demand.top_bid_price if demand.top_bid_price else 0
        out[3] = group.size / demand.size
        out[4] = bounded(group.price / demand.mean_price / 2) if demand.mean_price else 0
        return True

    cdef void pass_to(self, Round round, int position) noexcept:
        """Take the jobs up to this position out of the sums over the jobs behind."""
        cdef RoundJob job
        cdef int number
        while self.passed <= position:
            job = round.jobs[round.order[self.passed].index]
            self.demands[job.kind].weight_behind -= self.weight(job)
            self.demands[job.kind].size_behind -= job.size
            for number in range(round.finder.group_count):
                self.speed_behind[number] -= job.size * job.expectation.speeds[number] / job.expectation.best_speed
            self.passed += 1

    cdef void of_options(self, Round round, int row, float* out) noexcept:
        cdef OptionFinder finder = round.finder
        cdef RoundJob job = round.jobs[row]
        cdef Demand* demand = &self.demands[job.kind]
        self.pass_to(round, job.position)
        memset(out, 0, finder.count * OPTION_WIDTH * sizeof(float))
        cdef double weight = self.weight(job), best = job.expectation.best_speed
        cdef double behind = max(demand.weight_behind, 0) / weight, coming = demand.expected * demand.weight / weight
        cdef double length = (log(job.seconds_left) - demand.log_seconds) / 4
        cdef double size = (log(job.size) - demand.log_size) / 3
        cdef double scale = INFINITY, soonest = INFINITY, room = 0, cost, price, overrun, worth, fee
        cdef float reference[8]
        cdef float* inputs
        cdef Option* option
        cdef int at, term, own_group = -1
        if job.role == MOVABLE:
            own_group = round.timeline.sites[job.first_site].group
        for at in range(finder.group_count):
            if finder.groups[at].kind == job.kind:
                room += max(finder.groups[at].room, 0) * self.worth[at]

        for at in range(finder.count):
            option, inputs = &finder.options[at], out + at * OPTION_WIDTH
            inputs[28], inputs[29], inputs[30] = bounded(length), bounded(size), bounded(demand.load / 2)
            inputs[31], inputs[32] = job.position / <double>len(round.jobs), log(weight) / 3
            inputs[33] = bounded(job.expectation.sigma / 3)
            if option.action == PASS:
                inputs[24], inputs[26], inputs[27] = 0.5, bounded(size), log1p(round.bookings) / 2
                inputs[25] = bounded(log(soonest / demand.seconds + 0.03) / 3) if soonest < INFINITY else 1
                continue
            if option.action == BOOK:
                soonest = min(soonest, option.wait)
                inputs[10] = 0.1
            worth = self.worth[option.group]
            fee = finder.groups[option.group].price / demand.mean_price if demand.mean_price else 0
            inputs[12], inputs[13] = 0.05 * option.leftover, option.deviation / 2
            if option.displaced:
                inputs[20] = 0.1
                inputs[21] = 0.1 * bounded((option.victim - job.position) / <double>len(round.jobs))
            if job.resumable and option.action != BOOK:
                inputs[0] = bounded(log(option.speed / best) / 3)
                inputs[11] = squashed(self.fee_weight * (fee - option.speed / best * demand.size / demand.capacity))
                inputs[15] = option.speed / best
                inputs[16] = squashed(round.prices[option.group] / self.top_bids[row])
                if demand.size_behind > 1:
                    inputs[17] = self.speed_behind[option.group] / demand.size_behind
                inputs[18], inputs[19] = 0.2 * (option.action == STAY), 0.2 * (option.group == own_group)
                if option.action == START and job.seconds_done > 0:
                    inputs[22] = min(sqrt(job.expectation.restart / job.seconds_left), 1)
                inputs[23] = job.expectation.speed_deviation * (option.group != own_group) / 2
                continue
            # These are in seconds of the job's own time, until they are scaled below.
            price = job.size * worth * sqrt(worth) / demand.capacity
            overrun = max(option.seconds - option.conflict, 0)
            inputs[1], inputs[2] = option.wait, option.seconds
            inputs[3], inputs[4] = option.seconds * price * behind, option.seconds * price * coming
            inputs[5] = option.idle * worth * (behind + coming / 2) / demand.capacity
            inputs[6], inputs[7] = option.outlast * demand.wide / 2, overrun
            inputs[8] = max(option.seconds * job.expectation.ceiling - option.conflict, 0) - overrun
            inputs[11] = self.fee_weight * fee * option.seconds * job.size / exp(demand.log_size) / weight
            inputs[9] = squashed(log1p(10 * overrun / demand.seconds))
            if option.action == START:
                inputs[14] = max(length + size + 0.3, 0) / (1 + max(room - job.size * worth, 0) / exp(demand.log_size))
                inputs[14] = bounded(inputs[14] / 10)
            cost = option.wait + option.seconds + inputs[3] + inputs[4] + overrun
            if cost < scale:
                scale = cost
                for term in range(7):
                    reference[term] = inputs[term]
                reference[7] = inputs[11]
        if scale == INFINITY:
            return
        # Only differences between options matter, so each cost is taken against one option, as a share of its total.
        for at in range(finder.count):
            inputs = out + at * OPTION_WIDTH
            if finder.options[at].action != PASS:
                for term in range(1, 7):
                    inputs[term] = squashed((inputs[term] - reference[term]) / scale)
                inputs[7], inputs[8] = squashed(inputs[7] / scale), squashed(inputs[8] / scale) / 3
                inputs[11] = squashed((inputs[11] - reference[7]) / scale)
                # A preference of the job's own weighs little in a long queue, where the cost to others is most of it.
                for term in (10, 12, 13, 14):
                    inputs[term] *= reference[2] / scale
