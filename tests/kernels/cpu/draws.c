/* Prints draws, log-probabilities and the elementary functions exactly, so that two CPUs' can be compared. */
#include <stdio.h>

#include "sampler.c"

enum { VOCAB = 3001, RANKED = 5 };

static double uniform(void) {
    static uint64_t counter;
    return (mix(counter += GOLDEN) >> 11) * 0x1p-53;
}

int main(void) {
    void *scratch = malloc(tk_sampler_scratch(VOCAB, VOCAB));
    for (int i = 0; i < 500; i++) {
        float row[VOCAB];
        for (int token = 0; token < VOCAB; token++) row[token] = (uniform() - 0.5) * (1 + i % 40);
        Draw draw = {.temperature = 2 * uniform(), .top_p = i % 2 ? 0.8 : 1, .min_p = i % 3 ? 0 : 0.02, .seed = i,
                     .top_k = i % 5 ? 0 : 50, .repeat_penalty = 1.3, .frequency_penalty = 0.1, .penalized = 1,
                     .penalized_tokens = &i, .counts = &i};
        int32_t token = tk_sample(row, VOCAB, &draw, scratch), best[RANKED] = {0};
        double logprobs[RANKED] = {0}, logprob = tk_logprobs(row, VOCAB, token, RANKED, best, logprobs, scratch);
        const double x = uniform() * i;
        printf("%d %a %d %a %a %a %a %a\n", token, logprob, best[RANKED - 1], logprobs[RANKED - 1], own_exp(-x),
               own_log1p(x), own_sincos(x * x).cos, own_sincos(x * x).sin);
    }
}
