// The mixture of experts: the gate, and the grouped products of the experts that it chose.
#include "matmul.h"
#include "threads.h"

#define TOKENS_PER_TASK 32

enum { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

typedef struct {
    i64 experts, top_k, groups, top_groups, group_score_terms, scoring, normalize;
    double scale;
} Gate;

typedef struct {
    const Gate *gate;
    const float *logits, *bias;
    int32_t *chosen;
    float *weights;
    i64 tokens;
} Routing;

// Returns the index of the largest value and strikes it out. It is in range even if all are NaN.
static i64 take_largest(float *values, i64 count) {
    i64 best = 0;
    for (i64 i = 1; i < count; i++)
        if (values[i] > values[best]) best = i;
    values[best] = -INFINITY;
    return best;
}

static void score_experts(const Gate *gate, const float *logits, float *scores) {
    if (gate->scoring != SOFTMAX) {
        for (i64 e = 0; e < gate->experts; e++) {
            float x = logits[e];
            scores[e] = gate->scoring == SIGMOID ? 1 / (1 + expf(-x))
                                                 : sqrtf(x > 20 ? x : log1pf(expf(x)));
        }
        return;
    }
    float largest = -INFINITY, sum = 0;
    for (i64 e = 0; e < gate->experts; e++) largest = MAX(largest, logits[e]);
    for (i64 e = 0; e < gate->experts; e++) sum += scores[e] = expf(logits[e] - largest);
    for (i64 e = 0; e < gate->experts; e++) scores[e] /= sum;
}

static void keep_best_groups(const Gate *gate, float *merit) {
    i64 size = gate->experts / gate->groups;
    float group_merit[gate->groups], members[size];
    for (i64 g = 0; g < gate->groups; g++) {
        memcpy(members, merit + g * size, sizeof members);
        group_merit[g] = 0;
        for (i64 term = 0; term < gate->group_score_terms; term++)
            group_merit[g] += merit[g * size + take_largest(members, size)];
    }
    for (i64 kept = 0; kept < gate->top_groups; kept++) take_largest(group_merit, gate->groups);
    for (i64 e = 0; e < gate->experts; e++)
        if (group_merit[e / size] != -INFINITY) merit[e] = -INFINITY;
}

static void route_tokens(const void *argument, i64 task) {
    const Routing *job = argument;
    const Gate *gate = job->gate;
    float scores[gate->experts], merit[gate->experts];
    for (i64 t = task * TOKENS_PER_TASK; t < MIN(job->tokens, (task + 1) * TOKENS_PER_TASK); t++) {
        score_experts(gate, job->logits + t * gate->experts, scores);
        for (i64 e = 0; e < gate->experts; e++) merit[e] = scores[e] + job->bias[e];
        if (gate->top_groups < gate->groups) keep_best_groups(gate, merit);
        int32_t *chosen = job->chosen + t * gate->top_k;
        float sum = 1e-20f;
        for (i64 k = 0; k < gate->top_k; k++)
            sum += scores[chosen[k] = take_largest(merit, gate->experts)];
        for (i64 k = 0; k < gate->top_k; k++)
            job->weights[t * gate->top_k + k] =
                scores[chosen[k]] / (gate->normalize ? sum : 1) * (float)gate->scale;
    }
}

// Unless `counts` is NULL, each choice is added to its expert's count.
EXPORT void route(const Gate *gate, const Matrix *w, const float *bias, float *x, i64 tokens,
                  int32_t *chosen, float *weights, i64 *counts) {
    float *logits = scratch(SCRATCH_JOB, tokens * gate->experts * sizeof(float));
    // The smallest change in a logit can choose another expert.
    Matrix exact = *w;
    exact.is_exact = true;
    const Product product = {0, tokens, {x, w->inputs, NULL}, {logits, gate->experts, NULL}};
    multiply_all(&exact, &product, 1);
    Routing job = {gate, logits, bias, chosen, weights, tokens};
    parallel_for(CEIL_DIV(tokens, TOKENS_PER_TASK), route_tokens, &job);
    for (i64 i = 0; counts && i < tokens * gate->top_k; i++) counts[chosen[i]]++;
}

typedef struct {
    const float *results, *weights;
    const int32_t *chosen;
    float *out;
    i64 tokens, top_k, width;
} Combining;

static void combine_tokens(const void *argument, i64 task) {
    const Combining *job = argument;
    for (i64 t = task * TOKENS_PER_TASK; t < MIN(job->tokens, (task + 1) * TOKENS_PER_TASK); t++) {
        float *restrict out = job->out + t * job->width;
        for (i64 pair = t * job->top_k; pair < (t + 1) * job->top_k; pair++) {
            if (job->chosen[pair] < 0) continue;
            const float *result = job->results + pair * job->width, weight = job->weights[pair];
            for (i64 i = 0; i < job->width; i++) out[i] += weight * result[i];
        }
    }
}

// out[t] += sum over k of weights[t, k] * expert chosen[t, k] applied to x[t]. The (token, expert)
// pairs are sorted by expert, so that each expert's weights are read once.
EXPORT void add_experts(const Matrix *gate_up, const Matrix *down, float *x, i64 tokens, i64 top_k,
                        const int32_t *chosen, const float *weights, float *out) {
    const i64 experts = down->groups, inner = down->inputs, width = down->outputs;
    const i64 pairs = tokens * top_k;
    int32_t *pair_at = scratch(SCRATCH_ROUTES, 2 * pairs * sizeof(int32_t));
    int32_t *token_at = pair_at + pairs;
    i64 start[experts + 1], next[experts];
    memset(start, 0, sizeof start);
    for (i64 pair = 0; pair < pairs; pair++) start[chosen[pair] + 1] += chosen[pair] >= 0;
    for (i64 e = 0; e < experts; e++) start[e + 1] += next[e] = start[e];
    for (i64 pair = 0; pair < pairs; pair++) {
        if (chosen[pair] < 0) continue;
        i64 place = next[chosen[pair]]++;
        pair_at[place] = pair;
        token_at[place] = pair / top_k;
    }

    float *results = scratch(SCRATCH_JOB, pairs * (width + inner) * sizeof(float));
    float *activations = results + pairs * width;
    Product *ups = scratch(SCRATCH_PRODUCTS, 2 * experts * sizeof(Product)), *downs = ups + experts;
    i64 used = 0;
    for (i64 e = 0; e < experts; e++) {
        i64 rows = start[e + 1] - start[e];
        if (!rows) continue;
        Rows middle = {activations + start[e] * inner, inner, NULL};
        ups[used] = (Product){e, rows, {x, width, token_at + start[e]}, middle};
        downs[used++] = (Product){e, rows, middle, {results, width, pair_at + start[e]}};
    }
    multiply_all(gate_up, ups, used);
    multiply_all(down, downs, used);
    Combining job = {results, weights, chosen, out, tokens, top_k, width};
    parallel_for(CEIL_DIV(tokens, TOKENS_PER_TASK), combine_tokens, &job);
}
