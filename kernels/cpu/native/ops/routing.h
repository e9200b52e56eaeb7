/* Which experts a row goes to, and their shares: `Routing` of kernels/graph.py. */
#pragma once
#include "rowwise.h"

typedef struct {
    int32_t expert;
    int32_t slot; /* the row of the working space; an expert's slots are consecutive */
    float share;
} Route;

/* The indexes of the `wanted` highest merits, best first. NaN merits still give valid indexes. */
static void choose_best(const float *merits, int32_t count, int64_t wanted, int32_t *best) {
    for (int32_t index = 0; index < count; index++) {
        int64_t rank = MIN(index, wanted);
        for (; rank > 0 && merits[index] > merits[best[rank - 1]]; rank--)
            if (rank < wanted) best[rank] = best[rank - 1];
        if (rank < wanted) best[rank] = index;
    }
}

static void softmax_floats(float *out, const float *x, int64_t count) {
    float peak = x[0];
    for (int64_t i = 1; i < count; i++) peak = MAX(peak, x[i]);
    for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES)
        store_some(out + i, exponential(load_some(x + i, left) - peak), left);
    scale_floats(out, out, count, 1 / sum_floats(out, count));
}

/* Gives the experts outside the best groups a merit that cannot win. */
static void close_groups(const Routing *routing, float *merits, int64_t experts) {
    const int64_t size = experts / routing->groups;
    float totals[routing->groups];
    int32_t best[routing->groups], top[2];
    for (int64_t group = 0; group < routing->groups; group++) {
        const float *own = merits + group * size;
        choose_best(own, size, routing->group_top, top);
        totals[group] = own[top[0]] + (routing->group_top == 2 ? own[top[1]] : 0);
    }
    choose_best(totals, routing->groups, routing->groups, best);
    for (int64_t rank = routing->groups_used; rank < routing->groups; rank++)
        for (int64_t i = 0; i < size; i++) merits[best[rank] * size + i] = -INFINITY;
}

static void route_row(const Batch *batch, const void *arguments, int64_t row) {
    const ExpertsOp *op = arguments;
    const Routing *routing = &op->routing;
    const int64_t experts = op->scores.width;
    const float *scores = row_of(batch, op->scores, row);
    const int is_softmax_of_chosen = !routing->sigmoid && routing->normalized;
    const int ranks_by_score = !routing->bias && routing->groups_used == routing->groups;
    float weights[experts], merits[experts];
    if (routing->sigmoid) activate_floats(weights, scores, experts, SIGMOID);
    else if (!is_softmax_of_chosen || !ranks_by_score) softmax_floats(weights, scores, experts);

    int32_t chosen[op->used];
    for (int64_t i = 0; !ranks_by_score && i < experts; i++)
        merits[i] = weights[i] + (routing->bias ? routing->bias[i] : 0);
    if (routing->groups_used < routing->groups) close_groups(routing, merits, experts);
    choose_best(ranks_by_score ? scores : merits, experts, op->used, chosen);

    Route *routes = row_of(batch, op->routes, row);
    float peak = scores[chosen[0]], total = routing->sigmoid ? 1e-20f : 0;
    for (int64_t i = 1; i < op->used; i++) peak = MAX(scores[chosen[i]], peak);
    for (int64_t i = 0; i < op->used; i++) {
        routes[i].expert = chosen[i];
        routes[i].share = is_softmax_of_chosen ? exponential(splat(scores[chosen[i]] - peak))[0] : weights[chosen[i]];
        total += routes[i].share;
    }
    for (int64_t i = 0; i < op->used; i++) {
        const float scale = (float)routing->scale * (op->scales ? op->scales[chosen[i]] : 1);
        routes[i].share = routes[i].share / (routing->normalized ? total : 1) * scale;
    }
}
