"""The two agents as a `Scorer`. trainable.py has the same networks in torch, and a test holds the two together."""

from cpython cimport array
from libc.math cimport INFINITY, exp, expf, fabsf, log, log1p
from libc.string cimport memcpy

import array

import numpy as np

from duetto.policies.dual.inputs cimport GROUP_WIDTH, JOB_WIDTH, OPTION_WIDTH, AgentInputs
from duetto.policies.rounds.candidates cimport MOVABLE, RoundJob
from duetto.policies.rounds.options cimport STAY, Option
from duetto.policies.rounds.round cimport Round, Scorer

from duetto.policies.dual.network import HIDDEN_SCALE

ctypedef const float* Floats

cdef float HIDDEN = HIDDEN_SCALE
cdef array.array FLOATS = array.array("f")


cdef inline float dot(const float* one, const float* other, int count) noexcept:
    cdef float total = 0
    cdef int at
    for at in range(count):
        total += one[at] * other[at]
    return total


cdef inline void add_scaled(float* out, const float* values, float factor, int count) noexcept:
    cdef int at
    for at in range(count):
        out[at] += factor * values[at]


cdef inline void dense(
    float* out, const float* inputs, const float* matrix, const float* bias, int rows, int width
) noexcept:
    cdef int at
    for at in range(width):
        out[at] = bias[at] if bias else 0
    for at in range(rows):
        if inputs[at] != 0:
            add_scaled(out, matrix + at * width, inputs[at], width)


cdef inline void rectify(float* values, int count) noexcept:
    cdef int at
    for at in range(count):
        values[at] = values[at] if values[at] > 0 else 0


cdef inline float attention_share(float score) noexcept:
    """Before normalising. The score is bounded, so that this cannot overflow."""
    return expf(8 * score / (8 + fabsf(score)))


cdef void attend(float* out, const float* query, const float* keys, const float* values, int count, int width) noexcept:
    cdef float share, total = 0
    cdef int at
    for at in range(width):
        out[at] = 0
    for at in range(count):
        share = attention_share(dot(query, keys + at * width, width))
        add_scaled(out, values + at * width, share, width)
        total += share
    for at in range(width):
        out[at] /= total


cdef float* sized(array.array buffer, int count) except NULL:
    if len(buffer) <= count:
        array.resize(buffer, 2 * count + 1)
    return buffer.data.as_floats


cdef inline double log_add(double one, double other) noexcept:
    return max(one, other) + log1p(exp(min(one, other) - max(one, other)))


class Recording:
    """The decisions of an episode, as flat arrays. episodes.py names the columns of the first two."""

    def __init__(self):
        self.rounds, self.decisions = array.array("d"), array.array("f")
        self.jobs, self.groups, self.options = array.array("f"), array.array("f"), array.array("f")


cdef class NetworkScorer(Scorer):
    cdef readonly AgentInputs inputs
    cdef dict arrays
    cdef int width, summaries
    cdef Floats job_in, job_in_bias, group_in, group_in_bias, queries, keys, values, mixing, mixing_bias
    cdef Floats ordering_out, ordering_skip, option_in, option_in_bias, placement_out, placement_skip
    cdef float sharpness
    cdef array.array job_inputs, group_inputs, option_inputs, states, scratch, scores, option_scores, decisions
    cdef int groups_seen
    cdef object recording
    cdef unsigned long long random_state
    cdef bint samples_order, samples_placement

    def __init__(self, AgentInputs inputs not None, weights):
        """`weights` must have the shapes that network.py gives."""
        self.inputs = inputs
        self.arrays = {name: array.array("f", np.asarray(each, np.float32).tobytes()) for name, each in weights.items()}
        self.width = len(weights["job_in_bias"])
        self.job_in, self.job_in_bias = self.pointer("job_in"), self.pointer("job_in_bias")
        self.mixing, self.mixing_bias = self.pointer("mixing"), self.pointer("mixing_bias")
        self.ordering_out, self.ordering_skip = self.pointer("ordering_out"), self.pointer("ordering_skip")
        self.option_in, self.option_in_bias = self.pointer("option_in"), self.pointer("option_in_bias")
        self.placement_out, self.placement_skip = self.pointer("placement_out"), self.pointer("placement_skip")
        self.sharpness = 1
        if "queries" in weights:
            self.summaries = len(weights["queries"])
            self.group_in, self.group_in_bias = self.pointer("group_in"), self.pointer("group_in_bias")
            self.queries, self.keys, self.values = self.pointer("queries"), self.pointer("keys"), self.pointer("values")
        self.job_inputs, self.group_inputs, self.option_inputs, self.states = [FLOATS[:] for _ in range(4)]
        self.scratch, self.scores, self.option_scores, self.decisions = [FLOATS[:] for _ in range(4)]
        sized(self.scratch, (3 * self.summaries + 3) * self.width)

    cdef const float* pointer(self, name) except NULL:
        return (<array.array>self.arrays[name]).data.as_floats

    def explore(self, unsigned long long seed, double temperature, bint order=True, bint placement=True):
        """From now on, sample these decisions in place of taking the best, and write them to the recording returned."""
        self.recording, self.random_state = Recording(), seed
        self.sharpness = 1 / temperature
        self.samples_order, self.samples_placement = order, placement
        return self.recording

    cdef double gumbel(self) noexcept:
        """Adding this to scores and taking the highest samples from their softmax. The generator is SplitMix64."""
        self.random_state += 0x9E3779B97F4A7C15ULL
        cdef unsigned long long bits = self.random_state
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
        return -log(-log((((bits ^ (bits >> 31)) >> 11) + 0.5) / 9007199254740992.0))

    cdef int order(self, Round round) except -1:
        cdef int count = len(round.jobs), width = self.width, row
        cdef float* inputs = sized(self.job_inputs, count * JOB_WIDTH)
        cdef float* states = sized(self.states, (count + round.finder.group_count) * width)
        cdef float* scores = sized(self.scores, count)
        cdef float* decisions = sized(self.decisions, 5 * count)
        self.inputs.begin(round)
        for row in range(count):
            self.inputs.of_job(round, row, inputs + row * JOB_WIDTH)
            dense(states + row * width, inputs + row * JOB_WIDTH, self.job_in, self.job_in_bias, JOB_WIDTH, width)
        rectify(states, count * width)
        self.squeeze(round, states, count)
        for row in range(count):
            scores[row] = self.job_score(inputs + row * JOB_WIDTH, states + row * width)
            round.order[row].key = -scores[row] - (self.gumbel() if self.samples_order else 0)
        for row in range(5 * count):
            decisions[row] = 0
        return 0

    cdef int squeeze(self, Round round, float* states, int count) except -1:
        """Learnt queries sum up the jobs, and the last of them the groups of sites. Each job then reads those."""
        cdef int width = self.width, number
        cdef float* inputs = sized(self.group_inputs, round.finder.group_count * GROUP_WIDTH)
        cdef float* groups = states + count * width
        cdef float* summary = self.scratch.data.as_floats
        cdef float* keys = summary + 3 * width
        cdef float* row
        self.groups_seen = 0
        for number in range(round.finder.group_count):
            self.groups_seen += self.inputs.of_group(round, number, inputs + self.groups_seen * GROUP_WIDTH)
        for number in range(self.groups_seen if self.summaries else 0):
            row = inputs + number * GROUP_WIDTH
            dense(groups + number * width, row, self.group_in, self.group_in_bias, GROUP_WIDTH, width)
            rectify(groups + number * width, width)
        for number in range(self.summaries):
            if number < self.summaries - 1:
                attend(summary, self.queries + number * width, states, states, count, width)
            else:
                attend(summary, self.queries + number * width, groups, groups, self.groups_seen, width)
            dense(keys + number * width, summary, self.keys, NULL, width, width)
            dense(keys + (self.summaries + number) * width, summary, self.values, NULL, width, width)
        return 0

    cdef float job_score(self, const float* inputs, const float* state) noexcept:
        cdef int width = self.width
        cdef float* mixed = self.scratch.data.as_floats
        cdef float* message = mixed + width
        cdef float* keys = mixed + 3 * width
        dense(mixed, state, self.mixing, self.mixing_bias, width, width)
        if self.summaries:
            attend(message, state, keys, keys + self.summaries * width, self.summaries, width)
            add_scaled(mixed, message, 1, width)
        rectify(mixed, width)
        cdef float score = HIDDEN * dot(mixed, self.ordering_out, width) + dot(inputs, self.ordering_skip, JOB_WIDTH)
        return self.sharpness * score

    cdef float option_score(self, const float* inputs) noexcept:
        cdef float* state = self.scratch.data.as_floats
        dense(state, inputs, self.option_in, self.option_in_bias, OPTION_WIDTH, self.width)
        rectify(state, self.width)
        cdef float score = HIDDEN * dot(state, self.placement_out, self.width)
        return self.sharpness * (score + dot(inputs, self.placement_skip, OPTION_WIDTH))

    cdef int choose(self, Round round, int row) except -2:
        cdef int count = round.finder.count, at, best = 0, second = 0
        cdef RoundJob job = round.jobs[row]
        if count == 1:
            if round.finder.options[0].action != STAY:
                job.placement_inputs = None
            return 0
        cdef float* inputs = sized(self.option_inputs, count * OPTION_WIDTH)
        cdef float* scores = sized(self.option_scores, count)
        cdef double score, highest = -INFINITY
        self.inputs.of_options(round, row, inputs)
        for at in range(count):
            scores[at] = self.option_score(inputs + at * OPTION_WIDTH)
            score = scores[at] + (self.gumbel() if self.samples_placement else 0)
            if score > highest:
                best, highest = at, score
        if self.samples_placement:
            self.record_choice(round, job, best)
        elif self.recording is None:
            second = best == 0
            for at in range(count):
                if at != best and scores[at] > scores[second]:
                    second = at
            job.placement_inputs = (
                round.finder.options[best].action,
                (<char*>(inputs + best * OPTION_WIDTH))[: OPTION_WIDTH * sizeof(float)],
                (<char*>(inputs + second * OPTION_WIDTH))[: OPTION_WIDTH * sizeof(float)],
            )
        return best

    cdef int record_choice(self, Round round, RoundJob job, int chosen) except -1:
        cdef int count = round.finder.count, at
        cdef float* scores = self.option_scores.data.as_floats
        cdef float* decision = self.decisions.data.as_floats + 5 * job.position
        cdef double total = scores[0], highest = scores[0], stops, extra_stops = 0
        cdef Option* option
        for at in range(1, count):
            total, highest = log_add(total, scores[at]), max(highest, scores[at])
        if highest - total > -1e-3:
            return 0  # the choice is all but certain, so it has next to no gradient
        for at in range(count):
            option = &round.finder.options[at]
            stops = (option.displaced > 0) + (job.role == MOVABLE and option.action != STAY)
            extra_stops += stops * ((at == chosen) - exp(scores[at] - total))
        decision[1], decision[2], decision[3], decision[4] = count, chosen, scores[chosen] - total, extra_stops
        array.extend_buffer(self.recording.options, <char*>self.option_inputs.data.as_floats, count * OPTION_WIDTH)
        return 0

    cdef int finish(self, Round round, int placed) except -1:
        if self.recording is None:
            return 0
        cdef int count = len(round.jobs), position, row, stops = 0
        cdef float* decisions = self.decisions.data.as_floats
        cdef double rest = -INFINITY
        cdef RoundJob job
        cdef array.array jobs = self.recording.jobs
        for position in range(count - 1, -1, -1):
            # The probability of an order is that of each job being chosen from those that are left (Plackett-Luce).
            row = round.order[position].index
            rest = log_add(rest, self.scores.data.as_floats[row])
            decisions[5 * position] = self.scores.data.as_floats[row] - rest
            job = round.jobs[row]
            stops += job.role == MOVABLE and not job.stays
        for position in range(count):
            row = round.order[position].index
            array.extend_buffer(jobs, <char*>(self.job_inputs.data.as_floats + row * JOB_WIDTH), JOB_WIDTH)
        array.extend_buffer(self.recording.decisions, <char*>decisions, 5 * count)
        cdef char* groups = <char*>self.group_inputs.data.as_floats
        array.extend_buffer(self.recording.groups, groups, self.groups_seen * GROUP_WIDTH)
        self.recording.rounds.extend((round.now, count, placed if self.samples_order else 0, self.groups_seen, stops))
        return 0

    def ordering_effects(self, Round round not None, int row):
        """By how much each input raises the job's score above what it would be with the round's mean of that input."""
        self.order(round)
        cdef int count = len(round.jobs), at, other
        cdef float* every = self.job_inputs.data.as_floats
        cdef float* state = self.scratch.data.as_floats + 2 * self.width
        cdef float changed[JOB_WIDTH]
        effects = []
        for at in range(JOB_WIDTH):
            memcpy(changed, every + row * JOB_WIDTH, sizeof(changed))
            changed[at] = 0
            for other in range(count):
                changed[at] += every[other * JOB_WIDTH + at] / count
            dense(state, changed, self.job_in, self.job_in_bias, JOB_WIDTH, self.width)
            rectify(state, self.width)
            effects.append(self.scores.data.as_floats[row] - self.job_score(changed, state))
        return list(self.scores[:count]), effects

    def placement_effects(self, bytes chosen not None, bytes runner_up not None):
        """By how much each input raises the chosen option's score above what it would be with the runner-up's."""
        cdef const float* ours = <const float*><const char*>chosen
        cdef const float* theirs = <const float*><const char*>runner_up
        cdef float changed[OPTION_WIDTH]
        cdef int at
        effects = []
        for at in range(OPTION_WIDTH):
            memcpy(changed, ours, sizeof(changed))
            changed[at] = theirs[at]
            effects.append(self.option_score(ours) - self.option_score(changed))
        return effects
