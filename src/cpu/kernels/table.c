#include "cpu/kernels/table.h"

#define QUOTE_(name) #name
#define QUOTE(name) QUOTE_(name)

const struct kernels OF_THIS_SET(kernels) = {
    .name = QUOTE(INSTRUCTION_SET),
    .lanes = LANES,
    .quant = OF_THIS_SET(quant_kernels),
    .floats = OF_THIS_SET(float_kernels),
    .sparse = OF_THIS_SET(sparse_kernels),
    .rows = &OF_THIS_SET(row_kernels),
    .recurrent = &OF_THIS_SET(recurrent_kernels),
};
