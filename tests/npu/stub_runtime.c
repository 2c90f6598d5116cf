/* Stands in for librknnrt.so under qemu, so that the real rknn-toolkit-lite2 has something to call.
 *
 * An "engine" is one line of text: stub FRAMES CHANNELS BATCH TIME_WIDTH WEIGHT_MIB INTERNAL_MIB FAULT
 * Its output is a sum of all six inputs, with weights that tell them apart.
 */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FAILED = -1, NO_MEMORY = -4, BAD_PARAMETER = -5, BAD_ENGINE = -6, BAD_INPUT = -8 };
enum { INFO_ONLY = 0x100, APERTURE_MIB = 4000 };
enum { X, MASK, MU, T, SPKS, COND, OUT };
static const char *const NAMES[] = {"x", "mask", "mu", "t", "spks", "cond", "estimator_out"};

typedef struct {
    unsigned frames, channels, batch, time_width, weight_mib, internal_mib, held_mib;
    char fault[32];
    float *tensors[7];
} Engine;

typedef struct {
    uint32_t index, rank, dims[16];
    char name[256];
    uint32_t count, bytes, layout, type;
} TensorInfo;
typedef struct { uint32_t index; void *data; uint32_t bytes; uint8_t raw; uint32_t type, layout; } Input;
typedef struct { uint8_t as_float, allocated; uint32_t index; void *data; uint32_t bytes; } Output;

int stub_contexts, stub_loads, stub_held_mib, stub_core_mask;

static int has(const Engine *engine, const char *fault) { return strcmp(engine->fault, fault) == 0; }

static TensorInfo describe(const Engine *engine, int tensor) {
    TensorInfo info = {.rank = 3, .dims = {engine->batch, engine->channels, engine->frames}, .layout = 3, .type = 1};
    if (tensor == MASK) info.dims[1] = 1;
    if (tensor == SPKS) info.rank = 2;
    if (tensor == T) info.rank = engine->time_width > 1 ? 2 : 1, info.dims[1] = engine->time_width;
    info.count = 1;
    for (unsigned axis = 0; axis < info.rank; axis++) info.count *= info.dims[axis];
    info.bytes = 2 * info.count;
    strcpy(info.name, NAMES[tensor]);
    return info;
}

int rknn_init(Engine **context, const char *model, uint32_t size, uint32_t flags, void *extension) {
    char line[128] = "";
    Engine e = {0};
    FILE *file = size ? fmemopen((void *)model, size, "r") : fopen(model, "r");
    if (file) fgets(line, sizeof line, file), fclose(file);
    if (sscanf(line, "stub %u %u %u %u %u %u %31s", &e.frames, &e.channels, &e.batch, &e.time_width, &e.weight_mib,
               &e.internal_mib, e.fault) != 7)
        return BAD_ENGINE;
    if (!(flags & INFO_ONLY)) {
        e.held_mib = e.weight_mib + e.internal_mib;
        if (stub_held_mib + e.held_mib > APERTURE_MIB) return NO_MEMORY;
        stub_held_mib += e.held_mib, stub_loads++;
    }
    for (int tensor = X; tensor <= OUT; tensor++) e.tensors[tensor] = calloc(describe(&e, tensor).count, sizeof(float));
    *context = memcpy(malloc(sizeof e), &e, sizeof e);
    stub_contexts++;
    return 0;
}

int rknn_destroy(Engine *engine) {
    if (!engine) return FAILED;
    stub_contexts--, stub_held_mib -= engine->held_mib;
    for (int tensor = X; tensor <= OUT; tensor++) free(engine->tensors[tensor]);
    free(engine);
    return 0;
}

int rknn_query(Engine *engine, int question, void *answer, uint32_t size) {
    uint32_t *numbers = answer;
    if (question == 0) {
        numbers[0] = 6, numbers[1] = 1;
    } else if (question == 1 || question == 2) {
        TensorInfo info = describe(engine, question == 1 ? (int)numbers[0] : OUT);
        info.index = numbers[0];
        memcpy(answer, &info, sizeof info);
    } else if (question == 5) {
        strcpy(answer, "2.5.0 (0000000@2026-01-01T00:00:00)");
        strcpy((char *)answer + 256, "0.9.8");
    } else if (question == 6 && size == 64 && !has(engine, "no_memory_query")) {
        numbers[0] = engine->weight_mib << 20, numbers[1] = engine->internal_mib << 20; /* wraps, as the driver does */
    } else {
        return BAD_PARAMETER;
    }
    return 0;
}

int rknn_set_core_mask(Engine *engine, int mask) {
    if (mask && has(engine, "one_core")) return BAD_PARAMETER;
    stub_core_mask = mask;
    return 0;
}

int rknn_inputs_set(Engine *engine, uint32_t count, Input *inputs) {
    for (Input *input = inputs; input < inputs + count; input++) {
        if (input->type != 0 || input->bytes != describe(engine, input->index).count * sizeof(float)) return BAD_INPUT;
        memcpy(engine->tensors[input->index], input->data, input->bytes);
    }
    return 0;
}

int rknn_run(Engine *engine, void *extension) {
    if (has(engine, "run_fails")) return FAILED;
    float **v = engine->tensors;
    for (unsigned i = 0; i < describe(engine, OUT).count; i++) {
        unsigned line = i / engine->frames, row = line / engine->channels, frame = i % engine->frames;
        v[OUT][i] = v[X][i] + 2 * v[MU][i] + 3 * v[COND][i] + 4 * v[SPKS][line] +
                    5 * v[MASK][row * engine->frames + frame] + 6 * v[T][row * engine->time_width];
    }
    if (has(engine, "nan")) v[OUT][0] = NAN;
    return 0;
}

int rknn_outputs_get(Engine *engine, uint32_t count, Output *output, void *extension) {
    if (has(engine, "no_output")) return FAILED;
    output->bytes = describe(engine, OUT).count * sizeof(float);
    if (output->allocated) memcpy(output->data, engine->tensors[OUT], output->bytes);
    else output->data = engine->tensors[OUT];
    return 0;
}

int rknn_outputs_release(Engine *engine, uint32_t count, Output *outputs) { return 0; }

int rknn_set_input_shapes(Engine *engine, uint32_t count, TensorInfo *shapes) { return BAD_PARAMETER; }
