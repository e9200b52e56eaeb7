// Draws a token from a row of logits, as kernels/sampling.py defines it, without sorting the vocabulary.
//
// Scores are held as integers that order as the floats do, in blocks whose maxima let most passes skip most of the
// row. Every filter keeps a leading part of the ranking, so it comes down to the lowest rank that it lets through.

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "elementary.h"

// The clones do the same operations in the same order, so they round alike.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

enum { BLOCK = 128, LANES = 16 };

#define GOLDEN 0x9E3779B97F4A7C15u
#define BANNED INT32_MIN  // the key of a masked token, and of padding
#define MAX_NOISE 37.0    // no noise reaches this
#define MAX_GAP 64.0f     // exp(-64) counts for nothing beside the best token's 1

typedef int32_t Key;   // a score
typedef int64_t Rank;  // a key above a reversed token id: no two are equal, and the highest is the best token

typedef struct {
    Key *keys;       // [blocks * BLOCK]
    float *weights;  // [blocks * BLOCK]
    Key *peaks;      // [blocks] each block's highest key
    Rank *ranks;     // room for `select_best`
    int32_t blocks;
    Key peak;
} Scores;

typedef struct {
    double temperature, top_p, min_p;
    double repeat_penalty, presence_penalty, frequency_penalty;
    uint64_t seed, position;
    int32_t top_k;  // 0, or below the vocabulary's size
    int32_t biased, penalized;
    const int32_t *biased_tokens;     // [biased]
    const double *biases;             // [biased]
    const int32_t *penalized_tokens;  // [penalized], distinct
    const int32_t *counts;            // [penalized]
    const uint32_t *mask;             // [(vocab + 31) / 32], or NULL
    int32_t ranked;                   // at most the vocabulary's size
    int32_t *ranking;                 // [ranked] receives the best tokens by their raw logits, in order
    float *gaps;                      // [ranked] receives their logits, less the first's
} Draw;

static inline int32_t bits_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(int32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline int32_t flip_negative(int32_t bits) { return bits ^ ((bits >> 31) & INT32_MAX); }
static inline Key key_of(float score) { return flip_negative(bits_of(score + 0.0f)); }  // the sum turns -0 into 0
static inline float score_of(Key key) { return float_of(flip_negative(key)); }
static inline Rank rank_of(Key key, int32_t token) { return key * ((Rank)1 << 32) + (INT32_MAX - token); }
static inline Key rank_key(Rank rank) { return (Key)(rank >> 32); }
static inline int32_t rank_token(Rank rank) { return INT32_MAX - (int32_t)(rank & INT32_MAX); }
static inline int32_t max_of(int32_t a, int32_t b) { return a > b ? a : b; }
static inline int32_t min_of(int32_t a, int32_t b) { return a < b ? a : b; }

// The lowest rank that a token which is not banned can have.
#define ANY_ALLOWED rank_of(BANNED + 1, INT32_MAX)

// Scores

static int32_t block_count(int32_t vocab) { return (vocab + BLOCK - 1) / BLOCK; }

// The bytes of scratch memory for a call that ranks at most `ranked` tokens.
int64_t tk_sampler_scratch(int32_t vocab, int32_t ranked) {
    return (int64_t)block_count(vocab) * (2 * BLOCK + 1) * sizeof(Key) + (2 * (int64_t)ranked + 1) * sizeof(Rank);
}

VECTORIZED static void find_peaks(Scores *scores) {
    Key highest = BANNED;
    for (int32_t block = 0; block < scores->blocks; block++) {
        const Key *keys = scores->keys + block * BLOCK;
        Key peak = BANNED;
        for (int i = 0; i < BLOCK; i++) peak = max_of(peak, keys[i]);
        scores->peaks[block] = peak;
        highest = max_of(highest, peak);
    }
    scores->peak = highest;
}

// Returns 0 if a logit is not finite.
VECTORIZED static int load_scores(Scores *scores, const float *row, int32_t vocab, int32_t ranked, void *scratch) {
    int32_t blocks = block_count(vocab), magnitude = 0;
    Key *keys = (Key *)((Rank *)scratch + 2 * (int64_t)ranked + 1);
    for (int32_t token = 0; token < vocab; token++) {
        keys[token] = key_of(row[token]);
        magnitude = max_of(magnitude, bits_of(row[token]) & INT32_MAX);
    }
    for (int32_t token = vocab; token < blocks * BLOCK; token++) keys[token] = BANNED;
    float *weights = (float *)(keys + blocks * BLOCK);
    *scores = (Scores){keys, weights, .peaks = (Key *)(weights + blocks * BLOCK), .ranks = scratch, .blocks = blocks};
    find_peaks(scores);
    return magnitude <= bits_of(FLT_MAX);
}

static float finite_float(double value) { return (float)fmin(fmax(value, -FLT_MAX), FLT_MAX); }

VECTORIZED static void apply_mask(Key *restrict keys, const uint32_t *restrict mask, int32_t words) {
    uint32_t bit[32];
    for (int i = 0; i < 32; i++) bit[i] = 1u << i;
    for (int32_t word = 0; word < words; word++, keys += 32)
        for (int i = 0; i < 32; i++) {
            int32_t allowed = -((mask[word] & bit[i]) != 0);
            keys[i] = (keys[i] & allowed) | (BANNED & ~allowed);
        }
}

static void adjust_scores(Scores *scores, int32_t vocab, const Draw *draw) {
    for (int32_t i = 0; i < draw->biased; i++) {
        Key *key = &scores->keys[draw->biased_tokens[i]];
        *key = key_of(finite_float(score_of(*key) + draw->biases[i]));
    }
    for (int32_t i = 0; i < draw->penalized; i++) {
        Key *key = &scores->keys[draw->penalized_tokens[i]];
        double score = score_of(*key);
        score = finite_float(score > 0 ? score / draw->repeat_penalty : score * draw->repeat_penalty);
        *key = key_of(finite_float(score - draw->presence_penalty - draw->counts[i] * draw->frequency_penalty));
    }
    if (draw->mask) apply_mask(scores->keys, draw->mask, (vocab + 31) / 32);
    if (draw->biased || draw->penalized || draw->mask) find_peaks(scores);
}

// Ranking

static int32_t best_token(const Scores *scores) {
    int32_t block = 0;
    while (scores->peaks[block] != scores->peak) block++;
    int32_t token = block * BLOCK;
    while (scores->keys[token] != scores->peak) token++;
    return token;
}

static inline uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return bits ^ bits >> 31;
}

// Quickselect: moves the `wanted` highest ranks to the front, and returns the lowest of them.
static Rank keep_highest(Rank *ranks, int32_t count, int32_t wanted) {
    int32_t low = 0, high = count;
    for (uint64_t round = 1;; round++) {
        int32_t chosen = low + (int32_t)(mix(round * GOLDEN) % (uint64_t)(high - low)), split = low;
        Rank pivot = ranks[chosen];
        ranks[chosen] = ranks[high - 1];
        for (int32_t i = low; i < high - 1; i++) {
            Rank rank = ranks[i];
            ranks[i] = ranks[split];
            ranks[split] = rank;
            split += rank > pivot;
        }
        ranks[high - 1] = ranks[split];
        ranks[split] = pivot;
        if (split == wanted - 1) return pivot;
        if (split < wanted) low = split + 1;
        else high = split;
    }
}

// Puts the best `wanted` tokens first in `scores->ranks`, in no order, and returns the lowest rank that is among them.
static Rank select_best(Scores *scores, int32_t wanted) {
    Rank lowest = ANY_ALLOWED;
    int32_t count = 0;
    for (int32_t block = 0; block < scores->blocks; block++) {
        if (rank_of(scores->peaks[block], block * BLOCK) < lowest) continue;
        for (int32_t token = block * BLOCK; token < (block + 1) * BLOCK; token++) {
            Rank rank = rank_of(scores->keys[token], token);
            if (rank < lowest) continue;
            scores->ranks[count++] = rank;
            if (count > 2 * wanted) {
                lowest = keep_highest(scores->ranks, count, wanted);
                count = wanted;
            }
        }
    }
    return count >= wanted ? keep_highest(scores->ranks, count, wanted) : lowest;
}

static int compare_descending(const void *a, const void *b) {
    Rank first = *(const Rank *)a, second = *(const Rank *)b;
    return (first < second) - (first > second);
}

// Puts the best `wanted` tokens first in `scores->ranks`, in order.
static void sort_best(Scores *scores, int32_t wanted) {
    if (!wanted) return;
    select_best(scores, wanted);
    qsort(scores->ranks, wanted, sizeof(Rank), compare_descending);
}

// Probability

// The lesser of two floats that are not negative, in a form that vectorizes. A NaN loses.
static inline float at_most(float value, float limit) {
    return float_of(min_of(bits_of(value) & INT32_MAX, bits_of(limit)));
}

// exp(-x) for x from 0 to MAX_GAP, within two units in the last place, and exactly 1 at 0.
static inline float exp_negative(float x) {
    int32_t halvings = (int32_t)(x * 1.44269504f + 0.5f);
    float r = (halvings * 0.693359375f - x) - halvings * 2.12194440e-4f;  // log(2) in two parts
    float tail = 0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))));
    return (1 + r + r * r * tail) * float_of((127 - halvings) << 23);
}

// Sets each weight to exp((score - best score) / temperature), in the blocks that reach rank `lowest`.
VECTORIZED static void weigh(Scores *scores, double temperature, Rank lowest) {
    float best = score_of(scores->peak), scale = finite_float(1 / temperature), gaps[BLOCK];
    for (int32_t block = 0; block < scores->blocks; block++) {
        if (scores->peaks[block] < rank_key(lowest)) continue;
        const Key *keys = scores->keys + block * BLOCK;
        float *weights = scores->weights + block * BLOCK;
        // As one loop, the chain of dependent operations is too long for the processor to overlap.
        for (int i = 0; i < BLOCK; i++) gaps[i] = at_most(at_most(best - score_of(keys[i]), FLT_MAX) * scale, MAX_GAP);
        for (int i = 0; i < BLOCK; i++) weights[i] = exp_negative(gaps[i]);
    }
}

// The sum of the weights from rank `lowest` up.
VECTORIZED static double mass(const Scores *scores, Rank lowest) {
    Key cut_key = rank_key(lowest);
    int32_t cut_token = rank_token(lowest);
    double total = 0;
    for (int32_t block = 0; block < scores->blocks; block++) {
        if (scores->peaks[block] < cut_key) continue;
        const Key *keys = scores->keys + block * BLOCK;
        const float *weights = scores->weights + block * BLOCK;
        float counted[BLOCK], sums[LANES] = {0};
        for (int i = 0; i < BLOCK; i++)
            counted[i] = float_of(bits_of(weights[i]) & -(keys[i] >= cut_key + (block * BLOCK + i > cut_token)));
        for (int i = 0; i < BLOCK; i += LANES)
            for (int lane = 0; lane < LANES; lane++) sums[lane] += counted[i + lane];
        for (int lane = 0; lane < LANES / 2; lane++) sums[lane] += sums[lane + LANES / 2];
        double sum = 0;
        for (int lane = 0; lane < LANES / 2; lane++) sum += sums[lane];
        total += sum;
    }
    return total;
}

static double logprob(float logit, Key peak, double normalizer) { return (double)logit - score_of(peak) - normalizer; }

// Drawing

static inline double tempered(const Scores *scores, const Draw *draw, Key key) {
    return ((double)score_of(key) - score_of(scores->peak)) / draw->temperature;
}

static inline double noise(uint64_t bits) { return -own_log(-own_log(((double)(bits >> 12) + 0.5) * 0x1p-52)); }

// Bits whose upper half is below this cannot give a noise of `gap`, because -log(u) is at least 1 - u. The factor
// allows for single precision.
static inline uint32_t least_upper_bits(double gap) {
    const double least = 1 - exp_negative(MAX(gap, 0)) * (1 + 1e-5) - 0x1p-31;
    return (uint32_t)(MAX(least, 0) * 0x1p32);
}

// Whether any token of a block may have bits that high. `counter` is the one before the block's first.
VECTORIZED static int any_bits_reach(uint64_t counter, uint32_t least) {
    uint64_t carries = 0, shortfall = ((uint64_t)1 << 32) - least;
    for (int i = 0; i < BLOCK; i++) carries |= (mix(counter += GOLDEN) >> 32) + shortfall;
    return carries >> 32;
}

// Gumbel-max over the tokens from rank `lowest` up that pass min-p. Only those with a chance pay for logarithms.
static int32_t best_with_noise(const Scores *scores, const Draw *draw, Rank lowest) {
    uint64_t stream = mix(draw->seed ^ mix(draw->position + GOLDEN));
    double least_score = draw->min_p > 0 ? own_log(draw->min_p) : -INFINITY;
    int32_t winner = best_token(scores);
    double record = noise(mix(stream + (winner + 1) * GOLDEN));
    for (int32_t block = 0; block < scores->blocks; block++) {
        if (scores->peaks[block] < rank_key(lowest)) continue;
        double peak = tempered(scores, draw, scores->peaks[block]);
        if (peak < least_score || record - peak > MAX_NOISE) continue;
        uint32_t needed = least_upper_bits(record - peak);
        uint64_t counter = stream + block * BLOCK * GOLDEN;
        if (!any_bits_reach(counter, needed)) continue;
        for (int32_t token = block * BLOCK; token < (block + 1) * BLOCK; token++) {
            uint64_t bits = mix(counter += GOLDEN);
            if (bits >> 32 < needed || rank_of(scores->keys[token], token) < lowest) continue;
            double score = tempered(scores, draw, scores->keys[token]), value = score + noise(bits);
            if (score >= least_score && (value > record || (value == record && token < winner))) {
                record = value;
                winner = token;
            }
        }
    }
    return winner;
}

// Top-p's cut is never looked for. A winner is inside it if the better tokens fall short of top-p; if it is not, nor is
// any worse token, and the same noise is tried on the better ones. That takes 1 + log(1 / top-p) rounds on average.
static int32_t draw_token(Scores *scores, const Draw *draw) {
    Rank lowest = draw->top_k ? select_best(scores, draw->top_k) : ANY_ALLOWED;
    int32_t token = best_with_noise(scores, draw, lowest), best = best_token(scores);
    if (draw->top_p >= 1 || token == best) return token;
    weigh(scores, draw->temperature, lowest);
    double enough = draw->top_p * mass(scores, lowest);
    while (token != best) {
        Rank better = token ? rank_of(scores->keys[token], token - 1) : rank_of(scores->keys[0] + 1, INT32_MAX);
        if (mass(scores, better) < enough) break;
        token = best_with_noise(scores, draw, better);
    }
    return token;
}

// Entry points

// Returns the token, or -1 if a logit is not finite or the mask allows nothing. `scratch` has room to rank `top_k`
// tokens, and `ranked`.
int32_t tk_sample(const float *row, int32_t vocab, const Draw *draw, void *scratch) {
    Scores scores;
    if (!load_scores(&scores, row, vocab, max_of(draw->top_k, draw->ranked), scratch)) return -1;
    sort_best(&scores, draw->ranked);
    for (int32_t i = 0; i < draw->ranked; i++) {
        draw->ranking[i] = rank_token(scores.ranks[i]);
        draw->gaps[i] = row[draw->ranking[i]] - score_of(scores.peak);
    }
    adjust_scores(&scores, vocab, draw);
    if (scores.peak == BANNED) return -1;
    return draw->temperature > 0 ? draw_token(&scores, draw) : best_token(&scores);
}

// Returns the log-probability of `token`, or NaN if a logit is not finite, and writes the best `ranked` (at most
// `vocab`) tokens in order, with theirs.
double tk_logprobs(const float *row, int32_t vocab, int32_t token, int32_t ranked, int32_t *tokens, double *logprobs,
                   void *scratch) {
    Scores scores;
    if (!load_scores(&scores, row, vocab, ranked, scratch)) return NAN;
    weigh(&scores, 1, ANY_ALLOWED);
    double normalizer = own_log(mass(&scores, ANY_ALLOWED));
    sort_best(&scores, ranked);
    for (int32_t i = 0; i < ranked; i++) {
        tokens[i] = rank_token(scores.ranks[i]);
        logprobs[i] = logprob(row[tokens[i]], scores.peak, normalizer);
    }
    return logprob(row[token], scores.peak, normalizer);
}
