/* Runs one step of a plan with the NEON kernels, or given an argument the portable ones,
   so that a Python on another kind of CPU can test them.
   stdin: a Header, the offsets of the image's pointers, then the image. stdout: the image afterwards. */
#include <stdio.h>
#include <stdlib.h>

#include "plan.h"

typedef struct { int64_t image_bytes, pointer_count, ops, batch, next, end; } Header;

RunPlan tk_run_neon, tk_run_portable;
int tk_supports_neon(void);

static void *receive(int64_t bytes) {
    void *data = aligned_alloc(64, CEIL_DIV(bytes, 64) * 64);
    if (!data || fread(data, 1, bytes, stdin) != (size_t)bytes) exit(1);
    return data;
}

int main(int argc, char **argv) {
    if (argc == 1 && !tk_supports_neon()) return 2;
    const Header *header = receive(sizeof(Header));
    const int64_t *pointers = receive(header->pointer_count * sizeof(int64_t));
    char *image = receive(header->image_bytes);
    for (int64_t i = 0; i < header->pointer_count; i++) *(uintptr_t *)(image + pointers[i]) += (uintptr_t)image;

    Batch *batch = (Batch *)(image + header->batch);
    batch->threads = tk_threads_start(2);
    batch->scratch = aligned_alloc(64, batch->scratch_bytes);
    RunPlan *run = argc == 1 ? tk_run_neon : tk_run_portable;
    run((const Op *)(image + header->ops), header->next, header->end, batch, NULL);
    return fwrite(image, 1, header->image_bytes, stdout) != (size_t)header->image_bytes;
}
