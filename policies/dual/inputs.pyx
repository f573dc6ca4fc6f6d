"""What the agents see. Every input is a ratio, and none names a model, so one policy serves any cluster.

Costs are given as a rough total, and also one by one on a smaller scale. Rewards are too noisy to build the total from
its parts in good time, and this way the agents learn first how far to trust it, and then what it gets wrong.
"""

from libc.math cimport INFINITY, asinh, exp, fabs, log, log1p, pow, sqrt
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memset

from duetto.policies.dual.siblings cimport Siblings
from duetto.policies.rounds.candidates cimport MOVABLE, RoundJob
from duetto.policies.rounds.options cimport BOOK, PASS, START, STAY, Group, Option, OptionFinder
from duetto.policies.rounds.round cimport Round


cdef enum:  # the positions of a job's inputs
    # Of a job that cannot be stopped:
    AREA
    LENGTH
    SIZE
    CHEAPEST
    BREVITY
    WAITED
    SHARE
    # Of one that can:
    STOPPABLE
    RUNNING
    SURPLUS
    MARGIN
    # If its length is known:
    KNOWN_LENGTH
    KNOWN_SIZE
    # If not:
    DONE
    GUESS
    UNKNOWN_SIZE
    UNKNOWN
    UNKNOWN_RUNNING
    # Of any job:
    LOAD
    NO_ACCELERATOR
    # Of one that can be stopped:
    WINNER_SIZE


cdef enum:  # the positions of an option's inputs
    # Costs, for a job that cannot be stopped and for any booking:
    WAIT
    RUN_TIME
    DENIED_TO_QUEUE
    DENIED_TO_ARRIVALS
    IDLE
    OUTLAST
    FEE
    TOTAL
    OVERRUN
    OVERRUN_RISK
    OVERRUN_LENGTH
    IS_BOOKING
    NODE_DOUBT
    # For the start of a job that can be stopped:
    NET_SPEED
    SPEED
    PRICE
    SPEED_BEHIND
    FEE_RATE
    STAYS
    SAME_MODEL
    RESTART
    SPEED_DOUBT
    # For any start:
    DISPLACES
    VICTIM
    # For waiting with no booking:
    IS_PASS
    PASS_WAIT
    PASS_SIZE
    PASS_BOOKINGS
    # The same for all of a job's options:
    JOB_LENGTH
    JOB_SIZE
    JOB_LOAD
    JOB_PLACE
    JOB_DOUBT


def by_position(names):
    return tuple(names[position] for position in range(len(names)))


# `duetto why` calls the inputs by these names.
JOB_INPUTS = by_position({
    AREA: "the device time that it needs",
    LENGTH: "its time left",
    SIZE: "its size",
    CHEAPEST: "the least capacity that it can do with",
    BREVITY: "how much a wait adds to its slowdown",
    WAITED: "how long it has waited",
    SHARE: "its share of the cluster",
    STOPPABLE: "that it can be stopped",
    RUNNING: "that it is running",
    SURPLUS: "what it gains from a device, over the going price",
    MARGIN: "its margin over the going prices",
    KNOWN_LENGTH: "the time that it has still to run",
    KNOWN_SIZE: "the devices that it holds",
    DONE: "the work that it has done",
    GUESS: "a guess of its time left",
    UNKNOWN_SIZE: "its size, as its length is unknown",
    UNKNOWN: "that its length is unknown",
    UNKNOWN_RUNNING: "that it is running, as its length is unknown",
    LOAD: "the load",
    NO_ACCELERATOR: "that it needs no accelerator",
    WINNER_SIZE: "its size, as it can pay the going price",
})
GROUP_INPUTS = ("worth", "share that is free", "going price", "share of its kind", "fee")
OPTION_INPUTS = by_position({
    WAIT: "the wait",
    RUN_TIME: "the run time",
    DENIED_TO_QUEUE: "the capacity denied to the jobs behind it",
    DENIED_TO_ARRIVALS: "the capacity denied to jobs to come",
    IDLE: "devices left idle until it starts",
    OUTLAST: "keeping a node from becoming empty",
    FEE: "the fee",
    TOTAL: "the total cost to itself and to others",
    OVERRUN: "delaying a booking",
    OVERRUN_RISK: "the risk of delaying a booking",
    OVERRUN_LENGTH: "the length of that delay",
    IS_BOOKING: "that it is a booking for later",
    NODE_DOUBT: "the doubt about the node's speed",
    NET_SPEED: "its speed there, less the going price",
    SPEED: "its speed there",
    PRICE: "the going price of the model",
    SPEED_BEHIND: "the speed there of the jobs behind it",
    FEE_RATE: "the fee for each hour",
    STAYS: "staying where it runs",
    SAME_MODEL: "staying on its model",
    RESTART: "the cost of a restart",
    SPEED_DOUBT: "the doubt about its speed there",
    DISPLACES: "displacing a job",
    VICTIM: "how far behind the displaced job is",
    IS_PASS: "waiting with no booking",
    PASS_WAIT: "how far off a booking is",
    PASS_SIZE: "the size of a job that is not booked",
    PASS_BOOKINGS: "the bookings made already",
    JOB_LENGTH: "its length",
    JOB_SIZE: "its size",
    JOB_LOAD: "the load",
    JOB_PLACE: "its place in the order",
    JOB_DOUBT: "the doubt about its length",
})
assert (len(JOB_INPUTS), len(GROUP_INPUTS), len(OPTION_INPUTS)) == (JOB_WIDTH, GROUP_WIDTH, OPTION_WIDTH)

cdef int MEMORY = 256  # arrivals that the averages reach back over
cdef int CPU = 3
cdef double LEAST_WORTH = 0.05  # a model that nobody has wanted yet is not free
cdef double MOST_LOAD = 4  # a burst is not taken for a lasting rate above this many times the capacity
cdef double MOST_WEIGHT = 30
cdef double SMALL_SURPLUS = 0.02  # as a share of the highest price
cdef double LEAST_TAKEN = 0.05  # of its size, by a part of a GPU whose room only other parts could use
cdef float PART = 0.2  # the scale of the parts of a total


cdef inline float bounded(double value) noexcept:
    """A cluster far from all those in training looks like the nearest that was there."""
    return -3 if value < -3 else value if value < 3 else 3


cdef inline float squashed(double value) noexcept:
    """Nearly the value itself while that is small."""
    return 0 if value == 0 else 3 * value / (3 + fabs(value))


cdef inline double restart_share(RoundJob job) noexcept:
    return min(job.expectation.restart / job.seconds_left, 1)


cdef class AgentInputs:
    def __init__(self, objective, dict coefficients):
        self.coefficients, self.siblings = coefficients, Siblings()
        self.slowdown_weight, self.fee_weight, self.patience = objective.slowdown, objective.fee, objective.patience

    def __dealloc__(self):
        free(self.worth)
        free(self.speed_behind)
        free(self.booked_behind)
        free(self.top_bids)

    def add_groups(self, int known, int count):
        """Groups keep their numbers for good, and new ones come after the `known` ones."""
        self.worth = <double*>realloc(self.worth, (count + 1) * sizeof(double))
        self.speed_behind = <double*>realloc(self.speed_behind, (count + 1) * sizeof(double))
        self.booked_behind = <double*>realloc(self.booked_behind, (count + 1) * sizeof(double))
        if not (self.worth and self.speed_behind and self.booked_behind):
            raise MemoryError
        for group in range(known, count):
            self.worth[group] = 1

    def note_arrival(self, Round round not None, RoundJob job not None):
        cdef double best = job.expectation.best_speed
        if best <= 0:
            return
        self.siblings.note_arrival(job)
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
        cdef double quiet, unseen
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
            demand.weight_behind = demand.size_behind = demand.booked_behind = 0
        for number in range(groups):
            group = &finder.groups[number]
            demand = &self.demands[group.kind]
            demand.size += group.size
            demand.capacity += group.size * self.worth[number]
            demand.room += group.room * self.worth[number]
            demand.mean_price += group.size * group.price
            self.speed_behind[number] = self.booked_behind[number] = round.prices[number] = 0
        for row in range(count):
            job = round.jobs[row]
            demand = &self.demands[job.kind]
            if not demand.arrivals:  # it was running when the policy took over
                self.note_arrival(round, job)
            demand.jobs += 1
            demand.weight_behind += self.weight(job)
            demand.size_behind += job.size
            any_resumable |= job.resumable
            if job.earlier_booking >= 0:
                demand.booked_behind += self.weight(job)
                self.booked_behind[job.earlier_booking] += self.weight(job)
            for number in range(groups):
                self.speed_behind[number] += job.size * job.expectation.speeds[number] / job.expectation.best_speed
        if any_resumable:
            self.make_bids(round)
            round.find_prices()
        for kind in range(KIND_COUNT):
            demand = &self.demands[kind]
            if demand.jobs:
                demand.mean_price /= max(demand.size, 1)
                unseen = max(round.unseen[kind], 0)
                demand.load = log(demand.size_behind * (1 + unseen / demand.jobs) / max(demand.size, 1) + 0.2)
                demand.weight_behind += demand.weight * unseen
                quiet = max(round.now - demand.last_arrival, 0) / demand.seconds
                demand.expected = self.coefficients.recent * demand.recent * exp(-quiet)
                demand.expected += 0.065 * demand.lasting * exp(-quiet / 10)
                demand.expected = min(demand.expected, MOST_LOAD * demand.capacity * demand.seconds / demand.work)
        for number in range(groups):
            demand = &self.demands[finder.groups[number].kind]
            demand.top_bid_price = max(demand.top_bid_price, round.prices[number])
        return 0

    cdef int make_bids(self, Round round) except -1:
        """A job with little left gains most from a device. Where that is unknown, one that has done little does."""
        cdef Coefficients* powers = &self.coefficients
        cdef int groups = round.finder.group_count, row, number
        cdef double usual[KIND_COUNT]
        cdef double least[KIND_COUNT]
        cdef double bid, length, size, capacity, staying
        cdef RoundJob job
        for number in range(KIND_COUNT):
            usual[number] = exp(self.demands[number].log_seconds)
            least[number] = powers.least_length * usual[number]
        self.siblings.begin(round.jobs, least)
        for row, job in enumerate(round.jobs):
            size, capacity = log(job.size / 1000), log(self.least_capacity(round, job))
            if job.expectation.known or not job.resumable:
                length = log(job.seconds_left / usual[job.kind])
                bid = exp(powers.known_length * length + powers.known_size * size + powers.known_capacity * capacity)
                staying = powers.known_staying + powers.restart * sqrt(restart_share(job))
            else:
                length = log((job.seconds_done + least[job.kind]) / usual[job.kind])
                length += powers.siblings * self.siblings.log_ratio(job, least[job.kind])
                bid = powers.unknown_length * length + powers.unknown_size * size + powers.unknown_capacity * capacity
                bid, staying = powers.unknown_level * exp(bid), powers.unknown_staying
            self.top_bids[row] = bid
            for number in range(groups):
                round.bids[row * groups + number] = bid * job.expectation.speeds[number] / job.expectation.best_speed
            if job.role == MOVABLE:
                round.bids[row * groups + round.timeline.sites[job.first_site].group] *= 1 + staying
        return 0

    cdef double least_capacity(self, Round round, RoundJob job) noexcept:
        """The least worth of the devices that it would use up, over all models, for each second on its best one."""
        cdef double least = INFINITY
        cdef int number
        for number in range(round.finder.group_count):
            if job.expectation.speeds[number] > 0:
                least = min(least, self.worth[number] * job.expectation.best_speed / job.expectation.speeds[number])
        return least

    cdef double taken_over_asked(self, Round round, RoundJob job) noexcept:
        """What a part of a GPU keeps from other jobs, over its size.

        Beside running parts it takes next to nothing. After that it holds a whole GPU, with the waiting parts.
        """
        cdef double shared = round.timeline.shared_seconds(job) / job.seconds_left, together = 0
        cdef RoundJob other
        for other in round.jobs:
            if other.is_part:
                together += other.amount * min(other.seconds_left / job.seconds_left, 1)
        return shared * LEAST_TAKEN + (1 - shared) * 1000 / min(together, 1000)

    cdef void of_job(self, Round round, int row, float* out) noexcept:
        cdef RoundJob job = round.jobs[row]
        cdef Demand* demand = &self.demands[job.kind]
        cdef int number
        cdef double surplus = -INFINITY, capacity, area
        cdef float length = bounded((log(job.seconds_left) - demand.log_seconds) / 4)
        cdef float size = bounded((log(job.size) - demand.log_size) / 3)
        memset(out, 0, JOB_WIDTH * sizeof(float))
        out[LOAD], out[NO_ACCELERATOR] = bounded(demand.load / 2), 0.3 * (job.kind == CPU)
        if not job.resumable:
            capacity = log(self.least_capacity(round, job))
            area = self.coefficients.area_capacity * capacity - log(self.weight(job))
            if job.is_part:
                area += self.coefficients.area_part * log(self.taken_over_asked(round, job))
            out[AREA] = length + 0.75 * self.coefficients.area_size * size + bounded(area / 4)
            out[LENGTH], out[SIZE], out[CHEAPEST] = PART * length, PART * size, PART * bounded(capacity / 2)
            out[BREVITY], out[SHARE] = PART * log(self.weight(job)) / 4, PART * job.size / max(demand.size, 1)
            out[WAITED] = bounded(log1p(3 * max(round.now - job.submitted, 0) / (self.patience * demand.seconds)) / 3)
            out[WAITED] *= PART
            return
        for number in range(round.finder.group_count):
            if job.expectation.speeds[number] > 0:
                surplus = max(surplus, round.bids[row * round.finder.group_count + number] - round.prices[number])
        out[STOPPABLE], out[RUNNING] = 0.3, 0.05 * (job.role == MOVABLE)
        # Small differences matter most among the jobs that only just win or lose a device.
        out[SURPLUS] = bounded(asinh(surplus / max(SMALL_SURPLUS * demand.top_bid_price, 1e-3)) / 3)
        out[MARGIN] = PART * squashed(surplus / self.top_bids[row])
        out[WINNER_SIZE] = 0.5 * bounded(max(log(job.size / 1000), 0)) * (surplus > 0)
        if job.expectation.known:
            out[KNOWN_LENGTH], out[KNOWN_SIZE] = PART * length, PART * size
        else:
            out[DONE] = 2 * PART * bounded(log(job.seconds_done / exp(demand.log_seconds) + 0.05) / 3 + 0.5)
            out[GUESS], out[UNKNOWN_SIZE], out[UNKNOWN] = PART * length, 2 * PART * size, 0.5
            out[UNKNOWN_RUNNING] = 0.2 * (job.role == MOVABLE)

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
            if job.earlier_booking >= 0:
                self.demands[job.kind].booked_behind -= self.weight(job)
                self.booked_behind[job.earlier_booking] -= self.weight(job)
            for number in range(round.finder.group_count):
                self.speed_behind[number] -= job.size * job.expectation.speeds[number] / job.expectation.best_speed
            self.passed += 1

    cdef void of_options(self, Round round, int row, float* out) noexcept:
        cdef OptionFinder finder = round.finder
        cdef RoundJob job = round.jobs[row]
        cdef Demand* demand = &self.demands[job.kind]
        cdef float length = bounded((log(job.seconds_left) - demand.log_seconds) / 4)
        cdef float size = bounded((log(job.size) - demand.log_size) / 3)
        cdef double scale = INFINITY, soonest = INFINITY, total
        cdef float reference[TOTAL + 1]
        cdef float* inputs
        cdef Option* option
        cdef int at, term
        self.pass_to(round, job.position)
        memset(out, 0, finder.count * OPTION_WIDTH * sizeof(float))
        for at in range(finder.count):
            option, inputs = &finder.options[at], out + at * OPTION_WIDTH
            inputs[JOB_LENGTH], inputs[JOB_SIZE], inputs[JOB_LOAD] = length, size, bounded(demand.load / 2)
            inputs[JOB_PLACE] = job.position / <double>len(round.jobs)
            inputs[JOB_DOUBT] = bounded(job.expectation.sigma / 3)
            if option.displaced:
                inputs[DISPLACES] = 0.05
                inputs[VICTIM] = 0.05 * bounded((option.victim - job.position) / <double>len(round.jobs))
            if option.action == PASS:  # always the last
                inputs[IS_PASS], inputs[PASS_SIZE], inputs[PASS_BOOKINGS] = 0.5, size / 2, log1p(round.bookings) / 4
                inputs[PASS_WAIT] = bounded(log(soonest / demand.seconds + 0.03) / 6) if soonest < INFINITY else 0.5
            elif job.resumable and option.action != BOOK:
                self.of_resumable_start(round, row, option, inputs)
            else:
                soonest = min(soonest, option.wait) if option.action == BOOK else soonest
                total = self.of_costs(round, job, option, inputs)
                if total < scale:
                    scale = total
                    memcpy(reference, inputs, sizeof(reference))
        # Only differences between options matter, so each cost is taken against one option, as a share of its total.
        for at in range(finder.count if scale < INFINITY else 0):
            inputs = out + at * OPTION_WIDTH
            if finder.options[at].action != PASS:
                for term in range(TOTAL):
                    inputs[term] = PART * squashed((inputs[term] - reference[term]) / scale)
                inputs[TOTAL] = 1.5 * squashed((inputs[TOTAL] - reference[TOTAL]) / scale)
                inputs[OVERRUN] = squashed(inputs[OVERRUN] / scale)
                inputs[OVERRUN_RISK] = squashed(inputs[OVERRUN_RISK] / scale) / 6
                inputs[IS_BOOKING] *= reference[RUN_TIME] / scale
                inputs[NODE_DOUBT] *= reference[RUN_TIME] / scale

    cdef double of_costs(self, Round round, RoundJob job, Option* option, float* out) noexcept:
        """Costs in seconds of the job's own time, not yet scaled. Returns a rough total, to scale them by."""
        cdef Demand* demand = &self.demands[job.kind]
        cdef Coefficients* prices = &self.coefficients
        cdef double weight = self.weight(job), worth = self.worth[option.group] * option.hidden_speed
        cdef double behind = max(demand.weight_behind, 0) / weight, coming = demand.expected * demand.weight / weight
        cdef double relative_price = pow(worth * demand.size / demand.capacity, prices.worth)
        cdef double held = option.seconds * job.size / demand.size * relative_price
        cdef double share = round.finder.groups[option.group].size * self.worth[option.group] / demand.capacity
        cdef double excess = (self.booked_behind[option.group] / share - demand.booked_behind) / weight
        cdef double overrun = max(option.seconds - option.conflict, 0)
        out[WAIT], out[RUN_TIME] = option.wait, option.seconds
        out[DENIED_TO_QUEUE] = held * max(behind + prices.contention * excess, 0)
        out[DENIED_TO_ARRIVALS] = held * coming * pow(1 + option.seconds / demand.seconds, prices.long_run)
        out[IDLE] = option.idle * worth * (behind + coming / 2) / demand.capacity
        out[OUTLAST] = option.outlast * demand.wide / 4
        if demand.mean_price:
            out[FEE] = round.finder.groups[option.group].price / demand.mean_price * option.seconds
            out[FEE] *= self.fee_weight * job.size / exp(demand.log_size) / weight
        out[OVERRUN], out[OVERRUN_LENGTH] = overrun, squashed(log1p(10 * overrun / demand.seconds)) / 2
        out[OVERRUN_RISK] = max(option.seconds * job.expectation.ceiling - option.conflict, 0) - overrun
        out[IS_BOOKING], out[NODE_DOUBT] = 0.02 * (option.action == BOOK), PART * option.deviation
        out[TOTAL] = option.seconds + out[FEE] + prices.overrun * overrun
        out[TOTAL] += prices.wait * exp(prices.doubt * min(job.expectation.sigma, 1)) * option.wait
        out[TOTAL] += prices.queue * out[DENIED_TO_QUEUE] + prices.arrivals * out[DENIED_TO_ARRIVALS]
        out[TOTAL] += prices.idle * out[IDLE] + prices.outlast * out[OUTLAST]
        return out[TOTAL]

    cdef void of_resumable_start(self, Round round, int row, Option* option, float* out) noexcept:
        cdef RoundJob job = round.jobs[row]
        cdef Demand* demand = &self.demands[job.kind]
        cdef bint same_model = job.role == MOVABLE and option.group == round.timeline.sites[job.first_site].group
        cdef double speed = option.speed / job.expectation.best_speed
        cdef double price = bounded(round.prices[option.group] / self.top_bids[row])
        out[NET_SPEED], out[SPEED], out[PRICE] = 1.5 * (speed - price), 2 * PART * speed, 2 * PART * price
        if demand.size_behind > 1:
            out[SPEED_BEHIND] = self.speed_behind[option.group] / demand.size_behind * PART
        if demand.mean_price:
            out[FEE_RATE] = squashed(self.fee_weight * round.finder.groups[option.group].price / demand.mean_price / 2)
        out[STAYS], out[SAME_MODEL] = 0.1 * (option.action == STAY), 0.1 * same_model
        if option.action == START and job.seconds_done > 0:
            out[RESTART] = sqrt(restart_share(job))
        out[SPEED_DOUBT] = job.expectation.speed_deviation * (not same_model) / 4
