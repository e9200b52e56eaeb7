/* The loop over a plan. Each instruction set includes this once, and so gets its own copy of every op. */
#pragma once
#include "attention.h"
#include "delta_net.h"
#include "experts.h"
#include "screen.h"
#include "selective_scan.h"

static void run_quantize(const Batch *batch, const QuantizeOp *op) {
    for_quantized_rows(batch, op, op->out, quantize_op_row);
}

static void run_norm(const Batch *batch, const NormOp *op) {
    if (op->quants.width) for_quantized_rows(batch, op, op->quants, norm_and_quantize_row);
    else for_rows(batch, op, op->out, norm_row);
}

static void run_op(const Batch *batch, const Op *op) {
    static RowFunction *const ROW_FUNCTIONS[] = {
        [OP_EMBED] = embed_row,       [OP_GATHER] = gather_row,     [OP_CLAMP] = clamp_row,
        [OP_ADD] = add_row,           [OP_MULTIPLY] = multiply_row, [OP_ACTIVATE] = activate_row,
        [OP_SCALE] = scale_row,       [OP_COLUMNS] = columns_row,   [OP_GIVEN] = given_row,
        [OP_TURNS] = turns_row,       [OP_CONCAT] = concat_row,     [OP_SCALE_BY_POSITION] = scale_by_position_row,
    };
    switch (op->kind) {
    case OP_QUANTIZE: run_quantize(batch, op->arguments); break;
    case OP_NORM: run_norm(batch, op->arguments); break;
    case OP_PROJECT: run_project(batch, op->arguments); break;
    case OP_PROJECT_HEADS: run_project_heads(batch, op->arguments); break;
    case OP_STORE: run_store(batch, op->arguments); break;
    case OP_ATTEND: run_attend(batch, op->arguments); break;
    case OP_EXPERTS: run_experts(batch, op->arguments); break;
    case OP_CONVOLVE: run_convolve(batch, op->arguments); break;
    case OP_SCAN: run_selective_scan(batch, op->arguments); break;
    case OP_DELTA: run_delta_net(batch, op->arguments); break;
    case OP_SCREEN: run_screen(batch, op->arguments); break;
    case OP_BUILD_SCREEN: run_build_screen(batch, op->arguments); break;
    default: /* the arguments of each of these begin with `out` */
        for_rows(batch, op->arguments, *(const Value *)op->arguments, ROW_FUNCTIONS[op->kind]);
    }
}

/* In a decode, memory would idle between two products while one thread does the small ops. So the others are told which
   weights come next. Not across experts, which read so much that the cache would lose them again. */
static void announce_next_project(const Batch *batch, const Op *op, const Op *end) {
    while (op < end && op->kind != OP_PROJECT && op->kind != OP_EXPERTS) op++;
    if (op < end && op->kind == OP_PROJECT) announce_project(batch, op->arguments);
}

RunPlan RUN_PLAN;

int64_t RUN_PLAN(const Op *ops, int64_t next, int64_t end, const Batch *batch, const int32_t *interrupt) {
    while (next < end) {
        const Op *op = &ops[next++];
        if (STREAMS == 1 && op->kind == OP_PROJECT) announce_next_project(batch, op + 1, ops + end);
        run_op(batch, op);
        /* Attention follows its store at once: in an encoder, another step would overwrite the same pages. */
        if (op->kind != OP_STORE && interrupt && __atomic_load_n(interrupt, __ATOMIC_RELAXED)) break;
    }
    return next;
}
